//! Properties of the kernels. The Python tests compare their values with NumPy.

use bytemuck::{cast_slice, pod_collect_to_vec};
use paceline_core::{DType, Op, Reduction, Scalar, bf16, f16};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

fn reduce<T: Scalar>(op: Op, inputs: &[T]) -> T {
    let reduction =
        Reduction::new(T::DTYPE, op.into(), inputs.len() as u32).ok().flatten().expect("valid");
    let mut partial = reduction.lift(cast_slice(&inputs[..1]));
    inputs[1..].iter().for_each(|x| reduction.fold(&mut partial, bytemuck::bytes_of(x)));
    pod_collect_to_vec(&reduction.finish(partial))[0]
}

#[test]
fn the_mean_of_the_largest_values_is_finite() {
    for ranks in 1..=70 {
        assert_eq!(reduce(Op::Mean, &vec![f16::MAX; ranks]), f16::MAX);
        assert!(reduce(Op::Mean, &vec![bf16::MAX; ranks]).is_finite());
        assert!((reduce(Op::Mean, &vec![f32::MIN; ranks]) / f32::MIN - 1.0).abs() < 1e-5);
        assert!((reduce(Op::Mean, &vec![f64::MAX; ranks]) / f64::MAX - 1.0).abs() < 1e-13);
    }
}

#[test]
fn the_mean_keeps_the_smallest_float16() {
    let tiny = f16::MIN_POSITIVE_SUBNORMAL;
    assert_eq!(reduce(Op::Mean, &[tiny; 33]), tiny);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 200, ..Default::default() })]

    /// These bytes make many NaNs, infinities and zeros of both signs.
    #[test]
    fn merging_is_commutative_bit_for_bit_at_any_alignment(
        bytes in vec(select(&[0u8, 0, 0, 0x80, 0x7f, 0xff, 0xf8, 1][..]), 1 + 2 * 16 * 37),
    ) {
        let (a, b) = bytes[1..].split_at(16 * 37);
        for (&dtype, op) in DType::ALL.iter().flat_map(|dtype| Op::all().map(move |op| (dtype, op))) {
            let Ok(Some(reduction)) = Reduction::new(dtype, op.into(), 2) else { continue };
let mut one = reduction.lift(a);
let mut two = reduction.lift(b);
            reduction.fold(&mut one, b);
            reduction.merge(&mut two, &reduction.lift(a));
            prop_assert_eq!(one, two, "{} of {}", op, dtype);
        }
    }
}
