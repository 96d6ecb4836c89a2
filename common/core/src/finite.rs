//! Looking for NaNs and infinities.

use crate::DType;

/// Whether no value has an exponent of all ones. `bytes` begins with an element.
pub fn is_finite(dtype: DType, bytes: &[u8]) -> bool {
    macro_rules! none_has {
        ($word:ty, $exponent:literal) => {{
            let words = bytes.as_chunks().0.iter().map(|word| <$word>::from_ne_bytes(*word));
            // With no early exit, the loop vectorises.
            !words.fold(false, |found, word| found | (word & $exponent == $exponent))
        }};
    }
    match dtype {
        DType::Float16 => none_has!(u16, 0x7c00),
        DType::BFloat16 => none_has!(u16, 0x7f80),
        DType::Float32 | DType::Complex64 => none_has!(u32, 0x7f80_0000),
        DType::Float64 | DType::Complex128 => none_has!(u64, 0x7ff0_0000_0000_0000),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{bf16, f16};

    #[test]
    fn every_16_bit_pattern_is_judged_as_its_type_judges_it() {
        for bits in 0..=u16::MAX {
            let single = u32::from(bits) << 16;
            let double = u64::from(bits) << 48;
            assert_eq!(
                is_finite(DType::Float16, &bits.to_ne_bytes()),
                f16::from_bits(bits).is_finite()
            );
            assert_eq!(
                is_finite(DType::BFloat16, &bits.to_ne_bytes()),
                bf16::from_bits(bits).is_finite()
            );
            assert_eq!(
                is_finite(DType::Float32, &single.to_ne_bytes()),
                f32::from_bits(single).is_finite()
            );
            assert_eq!(
                is_finite(DType::Float64, &double.to_ne_bytes()),
                f64::from_bits(double).is_finite()
            );
        }
    }
}
