//! An array's type and shape: what ranks must agree on, whatever their memory looks like.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{DType, Invalid};

/// As many as NumPy allows.
pub const MAX_AXES: usize = 64;
/// 1 PiB, which keeps sums of sizes over all ranks within 64 bits.
const MAX_ARRAY_BYTES: u64 = 1 << 50;
const MAX_DESCRIPTION_BYTES: usize = 8192;

pub type Shape = SmallVec<[u64; 4]>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Element {
    Number(DType),
    /// Any other fixed-size type. It can be moved but not reduced.
    Opaque {
        /// The Python literal that a `.npy` header would hold, such as `'<U5'`.
        description: String,
        bytes: u32,
    },
}

impl Element {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Number(dtype) => dtype.bytes(),
            Self::Opaque { bytes, .. } => *bytes as usize,
        }
    }

    /// The type to reduce in.
    pub fn number(&self) -> Result<DType, Invalid> {
        match self {
            Self::Number(dtype) => Ok(*dtype),
            Self::Opaque { .. } => Err(Invalid(format!(
                "{self} cannot be reduced; the types are {}",
                crate::list(DType::ALL)
            ))),
        }
    }
}

impl From<DType> for Element {
    fn from(dtype: DType) -> Self {
        Self::Number(dtype)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(dtype) => dtype.fmt(f),
            Self::Opaque { description, .. } => {
                write!(f, "dtype({})", description.replace(char::is_control, " "))
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArraySpec {
    pub element: Element,
    pub shape: Shape,
}

impl ArraySpec {
    pub fn new(element: impl Into<Element>, shape: &[u64]) -> Self {
        Self { element: element.into(), shape: shape.into() }
    }

    /// Refuses an array past the limits. The sizes below are exact only for one that passes.
    pub fn check(&self) -> Result<(), Invalid> {
        if self.shape.len() > MAX_AXES {
            let axes = self.shape.len();
            return Err(Invalid(format!("an array has at most {MAX_AXES} axes, not {axes}")));
        }
        if matches!(&self.element, Element::Opaque { description, .. }
            if description.len() > MAX_DESCRIPTION_BYTES)
        {
            let limit = MAX_DESCRIPTION_BYTES;
            return Err(Invalid(format!("a type's description has at most {limit} bytes")));
        }
        // An empty axis counts as 1, so that no product of some of the axes can overflow either.
        let extent = product(self.shape.iter().map(|len| (*len).max(1)));
        if extent.saturating_mul(self.element.bytes().max(1) as u64) > MAX_ARRAY_BYTES {
            return Err(Invalid(format!("{self} is larger than the limit of 1 PiB")));
        }
        Ok(())
    }

    pub fn elements(&self) -> u64 {
        product(self.shape.iter().copied())
    }

    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.element.bytes() as u64)
    }

    /// The length of axis 0. A 0-d array counts as one row.
    pub fn rows(&self) -> u64 {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The type and shape of one row.
    pub fn row(&self) -> Self {
        Self::new(self.element.clone(), self.shape.get(1..).unwrap_or_default())
    }

    /// The same array with another length on one axis.
    pub fn with_length(&self, axis: usize, len: u64) -> Self {
        let mut changed = self.clone();
        changed.shape[axis] = len;
        changed
    }

    /// An array of `rows` rows that each look like this array.
    pub fn stacked(&self, rows: u64) -> Self {
        let mut stacked = self.clone();
        stacked.shape.insert(0, rows);
        stacked
    }
}

fn product(factors: impl Iterator<Item = u64>) -> u64 {
    factors.fold(1, u64::saturating_mul)
}

/// "float32[3, 4]".
impl fmt::Display for ArraySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.element, crate::list(&self.shape))
    }
}
