//! 16-bit floats, which are computed as `float32` a block at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::simd::convert;
use crate::DType;

/// Elements converted at a time: few enough to stay in the first-level cache.
pub const BLOCK_ELEMENTS: usize = 1024;

/// A block of `float32` values.
pub struct Wide {
    values: [f32; BLOCK_ELEMENTS],
    /// An aligned copy of the narrow values, for the CPU's own `float16` conversions.
    narrow: [f16; BLOCK_ELEMENTS],
    len: usize,
}

impl Wide {
    pub fn new() -> Self {
        Self { values: [0.0; BLOCK_ELEMENTS], narrow: [f16::ZERO; BLOCK_ELEMENTS], len: 0 }
    }

    /// Takes one block of `float16`, `bfloat16` or `float32`, and returns it as `float32`.
    pub fn load(&mut self, dtype: DType, from: &[u8]) -> &mut [u8] {
        self.len = from.len() / dtype.bytes();
        let (values, narrow) = (&mut self.values[..self.len], &mut self.narrow[..self.len]);
        match dtype {
            DType::Float16 => {
                cast_slice_mut(narrow).copy_from_slice(from);
                narrow.convert_to_f32_slice(values);
            }
            DType::BFloat16 => convert(cast_slice_mut(values), from, bf16::to_f32),
            _ => cast_slice_mut(values).copy_from_slice(from),
        }
        cast_slice_mut(values)
    }

    /// Rounds the block to the nearest values of `dtype`.
    pub fn store(&mut self, dtype: DType, into: &mut [u8]) {
        let (values, narrow) = (&self.values[..self.len], &mut self.narrow[..self.len]);
        match dtype {
            DType::Float16 => {
                narrow.convert_from_f32_slice(values);
                into.copy_from_slice(cast_slice(narrow));
            }
            DType::BFloat16 => convert(into, cast_slice(values), bf16::from_f32),
            _ => into.copy_from_slice(cast_slice(values)),
        }
    }
}
