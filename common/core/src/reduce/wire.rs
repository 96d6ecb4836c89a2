//! The form in which the results of a reduction cross the network, and the errors that rounding
//! them leaves.

use std::borrow::Cow;

use super::{
    Reduction,
    half::through_f32,
    int8,
    number::{from_bf16, to_bf16},
    simd::{convert, zip},
};
use crate::{Compression, DType, bf16};

/// `finished` tells a finished result, which has the input's type, from a partial one.
impl Reduction {
    fn dtype(&self, finished: bool) -> DType {
        if finished { self.input } else { self.partial }
    }

    /// Real numbers in so many elements.
    fn values(&self, elements: usize) -> usize {
        elements * (1 + usize::from(self.input.is_complex()))
    }

    /// Whether the form on the wire differs from the plain one.
    pub fn is_packed(&self) -> bool {
        self.packing != Compression::None
    }

    /// Whether a chunk on the wire can be cut between any two elements.
    pub fn is_divisible(&self) -> bool {
        self.packing != Compression::Int8
    }

    pub fn wire_bytes(&self, elements: usize, finished: bool) -> usize {
        match self.packing {
            Compression::None => elements * self.dtype(finished).bytes(),
            Compression::BFloat16 => 2 * self.values(elements),
            Compression::Int8 => int8::wire_bytes(self.values(elements)),
        }
    }

    /// For a reduction that is packed.
    pub fn pack(&self, result: &[u8], finished: bool) -> Vec<u8> {
        let dtype = self.dtype(finished);
        let mut wire = vec![0; self.wire_bytes(result.len() / dtype.bytes(), finished)];
        match self.packing {
            Compression::Int8 => int8::quantize(&mut wire, &to_f32(dtype, result)),
            _ => convert(&mut wire, &to_f32(dtype, result), to_bf16),
        }
        wire
    }

    /// The reverse of [`pack`](Self::pack).
    pub fn unpack(&self, wire: &[u8], elements: usize, finished: bool) -> Vec<u8> {
        from_f32(self.dtype(finished), self.unpack_as_f32(wire, elements))
    }

    fn unpack_as_f32(&self, wire: &[u8], elements: usize) -> Vec<u8> {
        let mut values = vec![0; 4 * self.values(elements)];
        match self.packing {
            Compression::Int8 => int8::dequantize(&mut values, wire),
            _ => convert::<bf16, f32>(&mut values, wire, from_bf16),
        }
        values
    }

    /// Whether errors of rounding can be kept. They are partial results, of the type `float32`.
    pub fn takes_residual(&self) -> bool {
        self.is_packed() && self.partial == DType::Float32
    }

    /// Adds the errors of the last call to a partial result.
    pub fn add_residual(&self, partial: &mut [u8], residual: &[u8]) {
        int8::add_within_scale(partial, residual);
    }

    /// Replaces a partial result with what is missing from `wire`, which it was packed into. A NaN
    /// or an infinity leaves nothing, or it would spoil all later calls.
    pub fn subtract_sent(&self, partial: &mut [u8], wire: &[u8], finished: bool) {
        let factor = self.divisor.filter(|_| finished).unwrap_or(1.0) as f32;
        zip(partial, &self.unpack_as_f32(wire, partial.len() / 4), |exact: f32, sent| {
            let error = exact - sent * factor;
            if error.is_finite() { error } else { 0.0 }
        });
    }
}

fn to_f32(dtype: DType, values: &[u8]) -> Cow<'_, [u8]> {
    match dtype {
        DType::Float32 | DType::Complex64 => values.into(),
        DType::Float64 | DType::Complex128 => {
            let mut narrow = vec![0; values.len() / 2];
            convert(&mut narrow, values, |x: f64| x as f32);
            narrow.into()
        }
        _ => {
            let mut wide = vec![0; 2 * values.len()];
            through_f32((DType::Float32, &mut wide), (dtype, values), |_| {});
            wide.into()
        }
    }
}

fn from_f32(dtype: DType, values: Vec<u8>) -> Vec<u8> {
    match dtype {
        DType::Float32 | DType::Complex64 => values,
        DType::Float64 | DType::Complex128 => {
            let mut wide = vec![0; 2 * values.len()];
            convert::<f32, f64>(&mut wide, &values, f64::from);
            wide
        }
        _ => {
            let mut narrow = vec![0; values.len() / 2];
            through_f32((dtype, &mut narrow), (DType::Float32, &values), |_| {});
            narrow
        }
    }
}
