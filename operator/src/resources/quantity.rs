//! Kubernetes' amounts of CPU and memory, such as `100m` and `1.5Gi`.

use serde_json::Value;

const UNITS: [(&str, f64); 15] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

/// In cores or bytes. It is `None` for anything but a positive amount, and the API server refuses
/// what is not an amount at all.
pub fn read(quantity: &Value) -> Option<f64> {
    parse(quantity).filter(|amount| *amount > 0.0)
}

/// As [`read`], but it takes 0 too.
pub fn parse(quantity: &Value) -> Option<f64> {
    let parse = |text: &str| {
        let split = |(unit, factor): (&str, f64)| Some((text.strip_suffix(unit)?, factor));
        let (number, factor) = UNITS.into_iter().find_map(split).unwrap_or((text, 1.0));
        Some(number.parse::<f64>().ok()? * factor)
    };
    let amount = quantity.as_f64().or_else(|| parse(quantity.as_str()?.trim()))?;
    (amount.is_finite() && amount >= 0.0).then_some(amount)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_notation_of_an_amount_is_read() {
        for notation in [json!(1_500_000), json!("1500k"), json!(" 1.5M"), json!("15E5")] {
            assert_eq!(read(&notation), Some(1.5e6), "{notation}");
        }
        assert_eq!((read(&json!("1.5Ki")), read(&json!("500m"))), (Some(1536.0), Some(0.5)));
        for nothing in [json!(null), json!("0"), json!("1GB"), json!("inf"), json!(-1), json!({})] {
            assert_eq!(read(&nothing), None, "{nothing}");
        }
    }
}
