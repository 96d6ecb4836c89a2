//! Reduction operators, and the types that each accepts.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{DType, Invalid};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// Integers wrap; on `bool`, or.
    Sum,
    /// Integers wrap; on `bool`, and.
    Prod,
    /// A NaN on any rank gives NaN.
    Min,
    /// A NaN on any rank gives NaN.
    Max,
    /// Does not overflow where the mean itself fits.
    Mean,
    /// Each input squared once, then summed.
    SumSquares,
    BitAnd,
    BitOr,
    BitXor,
    /// 0 or 1 in the input's type.
    LogicalAnd,
    /// 0 or 1 in the input's type.
    LogicalOr,
    /// No reduction: each rank gets its own values.
    Local,
}

const NAMES: [(Op, &[&str]); 12] = [
    (Op::Sum, &["sum", "add"]),
    (Op::Prod, &["prod", "product", "mul"]),
    (Op::Min, &["min", "minimum"]),
    (Op::Max, &["max", "maximum"]),
    (Op::Mean, &["mean", "avg", "average"]),
    (Op::SumSquares, &["sum_squares", "sum-squares", "square_add"]),
    (Op::BitAnd, &["band", "bitwise_and"]),
    (Op::BitOr, &["bor", "bitwise_or"]),
    (Op::BitXor, &["bxor", "bitwise_xor"]),
    (Op::LogicalAnd, &["land", "logical_and"]),
    (Op::LogicalOr, &["lor", "logical_or"]),
    (Op::Local, &["local"]),
];

impl Op {
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.iter().map(|(op, _)| *op)
    }

    fn accepts(self, dtype: DType) -> bool {
        let inexact = dtype.is_float() || dtype.is_complex();
        match self {
            Self::Sum | Self::Prod | Self::LogicalAnd | Self::LogicalOr | Self::Local => true,
            Self::Min | Self::Max => !dtype.is_complex(),
            Self::Mean => inexact,
            Self::SumSquares => !dtype.is_complex() && dtype != DType::Bool,
            Self::BitAnd | Self::BitOr | Self::BitXor => !inexact,
        }
    }

    /// Refuses a type for which this operator has no meaning.
    pub fn check(self, dtype: DType) -> Result<(), Invalid> {
        if self.accepts(dtype) {
            return Ok(());
        }
        let ops = crate::list(Self::all().filter(|op| op.accepts(dtype)));
        let types = crate::list(DType::ALL.iter().filter(|dtype| self.accepts(**dtype)));
        Err(Invalid(format!(
            "{self} is not defined for {dtype}; {dtype} takes {ops}, and {self} takes {types}"
        )))
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1[0])
    }
}

impl FromStr for Op {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let named = |names: &[&str]| names.iter().any(|n| n.eq_ignore_ascii_case(text.trim()));
        NAMES.iter().find(|(_, names)| named(names)).map(|(op, _)| *op).ok_or_else(|| {
            let ops = crate::list(Self::all());
            Invalid(format!("unknown operator {text:?}; the operators are {ops}"))
        })
    }
}

/// The form in which floats cross the network.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compression {
    None,
    BFloat16,
    /// With a scale for each block of 128 values.
    Int8,
}

impl Compression {
    /// Those that users can ask for, by the names of their types.
    pub const CHOICES: [(Self, DType); 2] =
        [(Self::BFloat16, DType::BFloat16), (Self::Int8, DType::Int8)];

    fn parse(name: &str) -> Result<Self, Invalid> {
        let chosen = Self::CHOICES.into_iter().find(|(_, dtype)| name.parse() == Ok(*dtype));
        chosen
            .map(|(compression, _)| compression)
            .ok_or_else(|| Invalid(format!("compress can only be bfloat16 or int8, not {name:?}")))
    }
}

/// An operator, and how floats are rounded on the way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Method {
    pub op: Op,
    /// Values are combined one by one in rank order, so the bits depend on nothing else.
    pub reproducible: bool,
    pub compress: Compression,
}

impl From<Op> for Method {
    fn from(op: Op) -> Self {
        Self { op, reproducible: false, compress: Compression::None }
    }
}

impl Method {
    /// Reads the arguments of a reduction as users write them.
    pub fn parse(op: &str, reproducible: bool, compress: Option<&str>) -> Result<Self, Invalid> {
        let compress = compress.map_or(Ok(Compression::None), Compression::parse)?;
        Ok(Self { op: op.parse()?, reproducible, compress })
    }

    pub fn check(self, dtype: DType) -> Result<(), Invalid> {
        let compresses = self.compress != Compression::None;
        if compresses && self.reproducible {
            return Err(Invalid("reproducible cannot be combined with compress".into()));
        }
        if compresses && !dtype.is_float() && !dtype.is_complex() {
            return Err(Invalid(format!(
                "compress is for floats and complex numbers, not {dtype}"
            )));
        }
        let loses_small_values = matches!(self.op, Op::Prod | Op::Min | Op::Max);
        if self.compress == Compression::Int8 && loses_small_values {
            return Err(Invalid(format!(
                "compress=int8 rounds the small values of a block to 0, so it cannot be used with {}",
                self.op
            )));
        }
        self.op.check(dtype)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reproducible = if self.reproducible { ", reproducible=True" } else { "" };
        write!(f, "op={}{reproducible}", self.op)?;
        match Compression::CHOICES.iter().find(|(choice, _)| *choice == self.compress) {
            Some((_, dtype)) => write!(f, ", compress={dtype}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip_in_any_case() {
        for op in Op::all() {
            assert_eq!(op.to_string().to_uppercase().parse(), Ok(op));
        }
        for &dtype in DType::ALL {
            assert_eq!(dtype.name().to_uppercase().parse(), Ok(dtype));
        }
        assert_eq!("Avg".parse(), Ok(Op::Mean));
        assert_eq!("BF16".parse(), Ok(DType::BFloat16));
    }
}
