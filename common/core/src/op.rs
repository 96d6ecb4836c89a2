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

/// An operator, and how floats are rounded on the way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Method {
    pub op: Op,
    /// Values are combined one by one in rank order, so the bits depend on nothing else.
    pub reproducible: bool,
    /// Values cross the network as `bfloat16`.
    pub compress: bool,
}

impl From<Op> for Method {
    fn from(op: Op) -> Self {
        Self { op, reproducible: false, compress: false }
    }
}

impl Method {
    /// Reads the arguments of a reduction as users write them.
    pub fn parse(op: &str, reproducible: bool, compress: Option<&str>) -> Result<Self, Invalid> {
        if let Some(name) = compress.filter(|name| name.parse() != Ok(DType::BFloat16)) {
            return Err(Invalid(format!("compress can only be bfloat16, not {name:?}")));
        }
        Ok(Self { op: op.parse()?, reproducible, compress: compress.is_some() })
    }

    pub fn check(self, dtype: DType) -> Result<(), Invalid> {
        if self.compress && self.reproducible {
            return Err(Invalid("reproducible cannot be combined with compress".into()));
        }
        if self.compress && !dtype.is_float() && !dtype.is_complex() {
            return Err(Invalid(format!(
                "compress is for floats and complex numbers, not {dtype}"
            )));
        }
        self.op.check(dtype)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reproducible = if self.reproducible { ", reproducible=True" } else { "" };
        write!(
            f,
            "op={}{reproducible}{}",
            self.op,
            if self.compress { ", compress=bfloat16" } else { "" }
        )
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
