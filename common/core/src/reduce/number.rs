//! Arithmetic on one element.
//!
//! Every operation of two values is commutative bit for bit: any NaN becomes the one canonical
//! NaN, and -0 is below +0. Two pods that combine the same values therefore get the same bits,
//! whichever operand each holds and whichever instructions its CPU uses.

use half::bf16;
use num_complex::Complex;

pub trait Number: bytemuck::Pod {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// 1 for any value but zero.
    fn truth(self) -> Self;
}

pub trait Ordered: Number {
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! integers {
    ($($int:ty),+) => {$(
        impl Number for $int {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn truth(self) -> Self { Self::from(self != 0) }
        }

        impl Ordered for $int {
            #[inline(always)]
            fn lesser(self, other: Self) -> Self { self.min(other) }
            #[inline(always)]
            fn greater(self, other: Self) -> Self { self.max(other) }
        }
    )+};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

trait Canonical {
    fn canonical(self) -> Self;
}

macro_rules! floats {
    ($($float:ty),+) => {$(
        impl Canonical for $float {
            // On bits, since the compiler may treat any NaN as any other in float arithmetic.
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { Self::NAN.to_bits() } else { self.to_bits() })
            }
        }

        impl Number for $float {
            #[inline(always)]
            fn add(self, other: Self) -> Self { (self + other).canonical() }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { (self * other).canonical() }
            #[inline(always)]
            fn truth(self) -> Self { if self == 0.0 { 0.0 } else { 1.0 } }
        }

        // The two selections differ only between zeros, and when there is a NaN.
        impl Ordered for $float {
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                let unordered = self.is_nan() | other.is_nan();
                let bits = if unordered { Self::NAN.to_bits() } else { one.to_bits() | two.to_bits() };
                Self::from_bits(bits)
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                let one = if self > other { self } else { other };
                let two = if other > self { other } else { self };
                let unordered = self.is_nan() | other.is_nan();
                let bits = if unordered { Self::NAN.to_bits() } else { one.to_bits() & two.to_bits() };
                Self::from_bits(bits)
            }
        }

        impl Number for Complex<$float> {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                Self::new((self.re + other.re).canonical(), (self.im + other.im).canonical())
            }
            #[inline(always)]
            fn mul(self, other: Self) -> Self {
                let product = self * other;
                Self::new(product.re.canonical(), product.im.canonical())
            }
            #[inline(always)]
            fn truth(self) -> Self {
                Self::new(if self.re == 0.0 && self.im == 0.0 { 0.0 } else { 1.0 }, 0.0)
            }
        }
    )+};
}

floats!(f32, f64);

/// Unlike `half`'s conversions, these two have no branches, so loops over them vectorise.
#[inline(always)]
pub fn from_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds to the nearest value, and from halfway to the even one.
#[inline(always)]
pub fn to_bf16(value: f32) -> bf16 {
    let bits = value.canonical().to_bits();
    bf16::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
}

/// `bfloat16` converts with a few shifts, so it is computed as `float32` in the same pass.
macro_rules! through_f32 {
    ($($method:ident),+) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self { to_bf16(from_bf16(self).$method(from_bf16(other))) }
    )+};
}

impl Number for bf16 {
    through_f32!(add, mul);

    #[inline(always)]
    fn truth(self) -> Self {
        to_bf16(from_bf16(self).truth())
    }
}

impl Ordered for bf16 {
    through_f32!(lesser, greater);
}
