//! Reductions over chunks of bytes.
//!
//! An input is *lifted* into a partial result (squared, scaled, or made 0 or 1), partial results
//! *merge* in any order, and the last one is *finished* into the output. A partial result may
//! have a wider type than the input. Between pods, either may be *packed* into a narrower one.

mod half;
mod int8;
mod number;
mod simd;
mod wire;

use self::{
    half::{BLOCK_ELEMENTS, Wide, through_f32},
    number::{Number, Ordered},
    simd::{map, zip},
};
use crate::{Complex32, Complex64, Compression, DType, Invalid, Method, Op, bf16};

/// Evaluates `$body` with `$T` as the Rust type that computes `$dtype`.
macro_rules! with_type {
    (ordered $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@all $dtype, $T => $body, )
    };
    (number $dtype:expr, $T:ident => $body:expr) => {
        with_type!(@all $dtype, $T => $body, Complex64 Complex32 Complex128 Complex64)
    };
    (@all $dtype:expr, $T:ident => $body:expr, $($more:tt)*) => {
        with_type!(@match $dtype, $T => $body, Bool u8 Int8 i8 Int16 i16 Int32 i32 Int64 i64
            UInt8 u8 UInt16 u16 UInt32 u32 UInt64 u64 BFloat16 bf16 Float32 f32 Float64 f64 $($more)*)
    };
    (@match $dtype:expr, $T:ident => $body:expr, $($variant:ident $rust:ident)+) => {
        match $dtype {
            $(DType::$variant => { type $T = $rust; $body })+
            other => unreachable!("no kernel takes {other} here"),
        }
    };
}

/// Turns sums into means. Rounding must not carry the mean of finite values past the largest finite
/// value.
macro_rules! divide {
    ($reduction:expr, $float:ty, $values:expr, $largest:expr) => {
        if let (Some(divisor), largest) = ($reduction.divisor.map(|by| by as $float), $largest) {
            map($values, |sum: $float| {
                if sum.is_finite() { (sum / divisor).clamp(-largest, largest) } else { sum }
            })
        }
    };
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Lift {
    Nothing,
    Truth,
    Square,
    /// By a power of two, which is exact above the subnormal range.
    Scale(f64),
}

#[derive(Debug, Clone, Copy)]
enum Merge {
    Add,
    Mul,
    Min,
    Max,
    And,
    Or,
    Xor,
}

/// One operator on one type, over a known number of ranks.
#[derive(Debug, Clone, Copy)]
pub struct Reduction {
    input: DType,
    partial: DType,
    lift: Lift,
    merge: Merge,
    /// For a mean, what the final sum is divided by.
    divisor: Option<f64>,
    ordered: bool,
    packing: Compression,
}

impl Reduction {
    /// Bytes that are moved and never merged.
    pub const BYTES: Self = Self {
        input: DType::UInt8,
        partial: DType::UInt8,
        lift: Lift::Nothing,
        merge: Merge::Or,
        divisor: None,
        ordered: false,
        packing: Compression::None,
    };

    /// Returns `None` for [`Op::Local`], which reduces nothing.
    pub fn new(dtype: DType, method: Method, ranks: u32) -> Result<Option<Self>, Invalid> {
        method.check(dtype)?;
        let op = method.op;
        // For anything else, every order gives the same bits.
        let rounds = (dtype.is_float() || dtype.is_complex())
            && matches!(op, Op::Sum | Op::Prod | Op::Mean | Op::SumSquares);
        let ordered = method.reproducible && rounds;
        let packing = match method.compress {
            Compression::BFloat16 if is_half(dtype) => Compression::None,
            other => other,
        };
        let widens = is_half(dtype) && (ordered || packing == Compression::Int8);
        let mut partial = if widens { DType::Float32 } else { dtype };
        let mut divisor = None;
        let logical = dtype == DType::Bool;
        let (lift, merge) = match op {
            Op::Local => return Ok(None),
            Op::LogicalAnd => (Lift::Truth, Merge::And),
            Op::LogicalOr => (Lift::Truth, Merge::Or),
            Op::Prod | Op::Min | Op::BitAnd if logical => (Lift::Truth, Merge::And),
            Op::Sum | Op::Max | Op::BitOr if logical => (Lift::Truth, Merge::Or),
            Op::BitXor if logical => (Lift::Truth, Merge::Xor),
            Op::Sum => (Lift::Nothing, Merge::Add),
            Op::Prod => (Lift::Nothing, Merge::Mul),
            Op::Min => (Lift::Nothing, Merge::Min),
            Op::Max => (Lift::Nothing, Merge::Max),
            Op::SumSquares => (Lift::Square, Merge::Add),
            Op::BitAnd => (Lift::Nothing, Merge::And),
            Op::BitOr => (Lift::Nothing, Merge::Or),
            Op::BitXor => (Lift::Nothing, Merge::Xor),
            Op::Mean if ordered => {
                divisor = Some(f64::from(ranks));
                (Lift::Nothing, Merge::Add)
            }
            Op::Mean => {
                // Scaling first keeps the sum in range. `float16` has too little range to spare
                // for that (small gradients would vanish), so it is summed as `float32`.
                if dtype == DType::Float16 {
                    partial = DType::Float32;
                }
                let scale = 1.0 / u64::from(ranks).next_power_of_two() as f64;
                divisor = Some(f64::from(ranks) * scale);
                (Lift::Scale(scale), Merge::Add)
            }
        };
        Ok(Some(Self { input: dtype, partial, lift, merge, divisor, ordered, packing }))
    }

    /// Whether inputs must be folded in one by one, in rank order.
    pub fn is_ordered(&self) -> bool {
        self.ordered
    }

    fn is_double(&self) -> bool {
        matches!(self.input, DType::Float64 | DType::Complex128)
    }

    fn lifts(&self) -> bool {
        self.lift != Lift::Nothing || self.partial != self.input
    }

    /// Whether one buffer can hold an input, then its partial result and then the output, each in
    /// its form on the wire.
    pub fn works_in_place(&self) -> bool {
        !self.is_packed() && !(is_half(self.input) && (self.lifts() || self.divisor.is_some()))
    }

    /// Makes a partial result of one input, if the reduction works in place.
    pub fn lift_in_place(&self, input: &mut [u8]) {
        self.lift.apply(self.input, input);
    }

    /// As [`finish`](Self::finish), if the reduction works in place.
    pub fn finish_in_place(&self, partial: &mut [u8]) {
        if self.is_double() {
            divide!(self, f64, partial, f64::MAX)
        } else {
            divide!(self, f32, partial, f32::MAX)
        }
    }

    /// The size of one element of an input or an output.
    pub fn element_bytes(&self) -> usize {
        self.input.bytes()
    }

    /// The size of one element of a partial result.
    pub fn partial_bytes(&self) -> usize {
        self.partial.bytes()
    }

    /// Makes a partial result of one input.
    pub fn lift(&self, input: &[u8]) -> Vec<u8> {
        if !self.lifts() {
            return input.to_vec();
        }
        let mut partial = vec![0; input.len() / self.element_bytes() * self.partial_bytes()];
        self.lift_into(&mut partial, input);
        partial
    }

    fn lift_into(&self, partial: &mut [u8], input: &[u8]) {
        if self.input == DType::Float16 || self.input != self.partial {
            let lift = |block: &mut [u8]| self.lift.apply(DType::Float32, block);
            through_f32((self.partial, partial), (self.input, input), lift);
        } else {
            partial.copy_from_slice(input);
            self.lift.apply(self.input, partial);
        }
    }

    /// Adds one input to a partial result.
    pub fn fold(&self, partial: &mut [u8], input: &[u8]) {
        if !self.lifts() {
            return self.merge(partial, input);
        }
        let mut scratch = [0; 8192];
        let elements = scratch.len() / self.partial_bytes();
        let inputs = input.chunks(elements * self.element_bytes());
        for (partial, input) in partial.chunks_mut(scratch.len()).zip(inputs) {
            let lifted = &mut scratch[..partial.len()];
            self.lift_into(lifted, input);
            self.merge(partial, lifted);
        }
    }

    /// Adds one partial result to another. The order of the two does not change a bit.
    pub fn merge(&self, partial: &mut [u8], other: &[u8]) {
        assert_eq!(partial.len(), other.len(), "chunks of different lengths");
        if self.partial != DType::Float16 || matches!(self.merge, Merge::And | Merge::Or) {
            return self.merge.apply(self.partial, partial, other);
        }
        let mut ours = Wide::new();
        let mut theirs = Wide::new();
        let block_bytes = BLOCK_ELEMENTS * self.partial_bytes();
        for (into, from) in partial.chunks_mut(block_bytes).zip(other.chunks(block_bytes)) {
            let a = ours.load(self.partial, into);
            let b = theirs.load(self.partial, from);
            self.merge.apply(DType::Float32, a, b);
            ours.store(self.partial, into);
        }
    }

    /// Turns the partial result of all ranks into the output.
    pub fn finish(&self, mut partial: Vec<u8>) -> Vec<u8> {
        if !is_half(self.input) || (self.divisor.is_none() && self.partial == self.input) {
            self.finish_in_place(&mut partial);
            return partial;
        }
        let mut output = vec![0; partial.len() / self.partial_bytes() * self.element_bytes()];
        through_f32((self.input, &mut output), (self.partial, &partial), |block| {
            divide!(self, f32, block, bf16::MAX.to_f32());
        });
        output
    }
}

fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::Float16 | DType::BFloat16)
}

impl Lift {
    fn apply(self, dtype: DType, values: &mut [u8]) {
        match self {
            Self::Nothing => {}
            Self::Truth => with_type!(number dtype, T => map(values, T::truth)),
            Self::Square => with_type!(ordered dtype, T => map(values, |x: T| x.mul(x))),
            Self::Scale(scale) if matches!(dtype, DType::Float64 | DType::Complex128) => {
                map(values, |x: f64| x.mul(scale));
            }
            Self::Scale(scale) if dtype == DType::BFloat16 => {
                let scale = bf16::from_f64(scale);
                map(values, |x: bf16| x.mul(scale));
            }
            Self::Scale(scale) => map(values, |x: f32| x.mul(scale as f32)),
        }
    }
}

impl Merge {
    fn apply(self, dtype: DType, into: &mut [u8], from: &[u8]) {
        match self {
            Self::Add => with_type!(number dtype, T => zip(into, from, T::add)),
            Self::Mul => with_type!(number dtype, T => zip(into, from, T::mul)),
            Self::Min => with_type!(ordered dtype, T => zip(into, from, T::lesser)),
            Self::Max => with_type!(ordered dtype, T => zip(into, from, T::greater)),
            // Zero has no bit set in any type, so these serve the logical operators too.
            Self::And => zip(into, from, |a: u8, b| a & b),
            Self::Or => zip(into, from, |a: u8, b| a | b),
            Self::Xor => zip(into, from, |a: u8, b| a ^ b),
        }
    }
}
