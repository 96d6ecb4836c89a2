//! The element types that reductions understand, under NumPy's names.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Complex32, Complex64, Invalid, bf16, f16};

macro_rules! dtypes {
    ($($variant:ident $bytes:literal [$($name:literal),+];)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum DType { $($variant),+ }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn bytes(self) -> usize {
                match self { $(Self::$variant => $bytes),+ }
            }

            /// The name, then its aliases.
            fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$($name),+]),+ }
            }
        }
    };
}

// `float`, `int` and `long` are left out: NumPy, torch and C give them different widths. So are `i8`
// and `u8`, in which Rust counts bits and NumPy bytes.
dtypes! {
    Bool 1 ["bool", "boolean"];
    Int8 1 ["int8"];
    Int16 2 ["int16", "i16"];
    Int32 4 ["int32", "i32"];
    Int64 8 ["int64", "i64"];
    UInt8 1 ["uint8"];
    UInt16 2 ["uint16", "u16"];
    UInt32 4 ["uint32", "u32"];
    UInt64 8 ["uint64", "u64"];
    Float16 2 ["float16", "f16", "fp16", "half"];
    BFloat16 2 ["bfloat16", "bf16"];
    Float32 4 ["float32", "f32", "fp32", "single"];
    Float64 8 ["float64", "f64", "fp64", "double"];
    Complex64 8 ["complex64", "c64"];
    Complex128 16 ["complex128", "c128"];
}

impl DType {
    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float16 | Self::BFloat16 | Self::Float32 | Self::Float64)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if matches!(text.trim(), "i8" | "u8" | "I8" | "U8") {
            return Err(Invalid(format!(
                "the type {text:?} is ambiguous, since it has 8 bytes in NumPy and 8 bits in Rust; \
                 write int8, uint8, int64 or uint64"
            )));
        }
        let named =
            |dtype: &&Self| dtype.names().iter().any(|n| n.eq_ignore_ascii_case(text.trim()));
        Self::ALL.iter().find(named).copied().ok_or_else(|| {
            Invalid(format!("unknown type {text:?}; the types are {}", crate::list(Self::ALL)))
        })
    }
}

/// A Rust type that is one of the element types. `bool` is absent, since not every byte is one.
pub trait Scalar: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;
}

macro_rules! scalars {
    ($($rust:ty => $variant:ident),+) => {
        $(impl Scalar for $rust { const DTYPE: DType = DType::$variant; })+
    };
}

scalars!(
    i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64,
    u8 => UInt8, u16 => UInt16, u32 => UInt32, u64 => UInt64,
    f16 => Float16, bf16 => BFloat16, f32 => Float32, f64 => Float64,
    Complex32 => Complex64, Complex64 => Complex128
);
