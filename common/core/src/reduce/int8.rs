//! `float32` values as blocks of `int8`, each with a scale of its own.
//!
//! A block is its largest finite magnitude as a little-endian `float32`, and then a code for each
//! value. Three codes stand for NaN and the infinities, so those leave their neighbours alone.

use super::simd::vectorised;

/// The scale then adds 3% to the bytes.
const BLOCK_VALUES: usize = 128;
const SCALE_BYTES: usize = 4;
const BLOCK_BYTES: usize = SCALE_BYTES + BLOCK_VALUES;
/// The code of the largest finite value.
const STEPS: f32 = 126.0;
const INFINITY: i8 = 127;
const NAN: i8 = -128;
/// Adding this rounds a small number to the nearest integer, which is then in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub fn wire_bytes(values: usize) -> usize {
    values + SCALE_BYTES * values.div_ceil(BLOCK_VALUES)
}

/// The largest finite magnitude, but never zero.
#[inline(always)]
fn scale(values: &[[u8; 4]]) -> f32 {
    // Magnitudes are ordered as their bits are.
    let mut largest = 1;
    for value in values {
        let bits = u32::from_ne_bytes(*value) & !(1 << 31);
        largest = largest.max(if bits < f32::INFINITY.to_bits() { bits } else { 0 });
    }
    f32::from_bits(largest)
}

#[inline(always)]
fn code(value: f32, scale: f32) -> i8 {
    // Dividing first stays in range, also if the scale is subnormal.
    let finite = (value / scale * STEPS + ROUNDER).to_bits() as i8;
    let infinite = if value > 0.0 { INFINITY } else { -INFINITY };
    let other = if value.is_nan() { NAN } else { infinite };
    if value.is_finite() { finite } else { other }
}

#[inline(always)]
fn value(code: i8, scale: f32) -> f32 {
    let steps = f32::from(code);
    let other = if code == NAN { f32::NAN } else { steps * f32::INFINITY };
    if steps.abs() <= STEPS { steps / STEPS * scale } else { other }
}

vectorised! {
    pub fn quantize(wire: &mut [u8], values: &[u8]) {
        let blocks = values.as_chunks::<4>().0.chunks(BLOCK_VALUES);
        for (block, values) in wire.chunks_mut(BLOCK_BYTES).zip(blocks) {
            let (scale, (head, codes)) = (scale(values), block.split_at_mut(SCALE_BYTES));
            head.copy_from_slice(&scale.to_le_bytes());
            for (into, value) in codes.iter_mut().zip(values) {
                *into = code(f32::from_ne_bytes(*value), scale) as u8;
            }
        }
    }

    /// Leaves out an error that exceeds all values of its block. It is what remains of a spike,
    /// which the program has clipped or skipped, and would swamp several later steps.
    pub fn add_within_scale(values: &mut [u8], errors: &[u8]) {
        let blocks = values.as_chunks_mut::<4>().0.chunks_mut(BLOCK_VALUES);
        for (values, errors) in blocks.zip(errors.as_chunks::<4>().0.chunks(BLOCK_VALUES)) {
            let scale = scale(values);
            for (value, error) in values.iter_mut().zip(errors) {
                let error = f32::from_ne_bytes(*error);
                let kept = if error.abs() <= scale { error } else { 0.0 };
                *value = (f32::from_ne_bytes(*value) + kept).to_ne_bytes();
            }
        }
    }

    pub fn dequantize(values: &mut [u8], wire: &[u8]) {
        let blocks = values.as_chunks_mut::<4>().0.chunks_mut(BLOCK_VALUES);
        for (values, block) in blocks.zip(wire.chunks(BLOCK_BYTES)) {
            let Some((scale, codes)) = block.split_first_chunk() else { return };
            let scale = f32::from_le_bytes(*scale);
            for (into, code) in values.iter_mut().zip(codes) {
                *into = value(*code as i8, scale).to_ne_bytes();
            }
        }
    }
}
