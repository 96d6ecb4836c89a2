//! Conversions between 16-bit floats and `float32`, a block at a time. `float16` is always
//! computed this way, and `bfloat16` where its partial results are wider.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::{
    number::{from_bf16, to_bf16},
    simd::convert,
};
use crate::DType;

/// Elements converted at a time: few enough to stay in the first-level cache.
pub const BLOCK_ELEMENTS: usize = 1024;

/// A block of `float32` values.
pub struct Wide {
    values: [f32; BLOCK_ELEMENTS],
    len: usize,
}

impl Wide {
    pub fn new() -> Self {
        Self { values: [0.0; BLOCK_ELEMENTS], len: 0 }
    }

    /// Takes one block of `float16`, `bfloat16` or `float32`, and returns it as `float32`.
    pub fn load(&mut self, dtype: DType, from: &[u8]) -> &mut [u8] {
        self.len = from.len() / dtype.bytes();
        let values = cast_slice_mut(&mut self.values[..self.len]);
        match dtype {
            DType::Float16 => {
                let done = native::widen(values, from);
                convert(&mut values[4 * done..], &from[2 * done..], f16::to_f32);
            }
            DType::BFloat16 => convert(values, from, from_bf16),
            _ => values.copy_from_slice(from),
        }
        values
    }

    /// Rounds the block to the nearest values of `dtype`.
    pub fn store(&self, dtype: DType, into: &mut [u8]) {
        let values = cast_slice(&self.values[..self.len]);
        match dtype {
            DType::Float16 => {
                let done = native::narrow(into, values);
                convert(&mut into[2 * done..], &values[4 * done..], f16::from_f32);
            }
            DType::BFloat16 => convert(into, values, to_bf16),
            _ => into.copy_from_slice(values),
        }
    }
}

/// Converts between float types, applying `change` to the values as `float32`.
pub fn through_f32(into: (DType, &mut [u8]), from: (DType, &[u8]), change: impl Fn(&mut [u8])) {
    let mut wide = Wide::new();
    let sources = from.1.chunks(BLOCK_ELEMENTS * from.0.bytes());
    for (target, source) in into.1.chunks_mut(BLOCK_ELEMENTS * into.0.bytes()).zip(sources) {
        change(wide.load(from.0, source));
        wide.store(into.0, target);
    }
}

/// The CPU's own vector conversions. Each returns how many elements it has done.
///
/// `half` has these too, but it chooses the instructions anew for every eight elements.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod native {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    macro_rules! with_f16c {
        ($name:ident, $from:literal => $into:literal, $convert:expr) => {
            pub fn $name(into: &mut [u8], from: &[u8]) -> usize {
                #[target_feature(enable = "avx,f16c")]
                fn run(into: &mut [[u8; $into]], from: &[[u8; $from]]) -> usize {
                    for (into, from) in into.iter_mut().zip(from) {
                        *into = cast($convert(cast(*from)));
                    }
                    8 * from.len()
                }
                if !is_x86_feature_detected!("avx") || !is_x86_feature_detected!("f16c") {
                    return 0;
                }
                // SAFETY: the CPU has both features.
                unsafe { run(into.as_chunks_mut().0, from.as_chunks().0) }
            }
        };
    }

    with_f16c!(widen, 16 => 32, _mm256_cvtph_ps);
    with_f16c!(narrow, 32 => 16, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);
}

/// On Arm, `half` converts slices with NEON. It needs them aligned, so they are copied.
#[cfg(not(target_arch = "x86_64"))]
mod native {
    use bytemuck::{cast_slice, cast_slice_mut};
    use half::{f16, slice::HalfFloatSliceExt};

    use super::BLOCK_ELEMENTS;

    pub fn widen(into: &mut [u8], from: &[u8]) -> usize {
        let narrow = &mut [f16::ZERO; BLOCK_ELEMENTS][..from.len() / 2];
        cast_slice_mut(narrow).copy_from_slice(from);
        narrow.convert_to_f32_slice(cast_slice_mut(into));
        narrow.len()
    }

    pub fn narrow(into: &mut [u8], from: &[u8]) -> usize {
        let narrow = &mut [f16::ZERO; BLOCK_ELEMENTS][..into.len() / 2];
        narrow.convert_from_f32_slice(cast_slice(from));
        into.copy_from_slice(cast_slice(narrow));
        narrow.len()
    }
}
