//! Runs a scenario from many seeds, and says how to replay one that fails.

use std::panic;

pub fn each_seed(usual: u64, scenario: impl Fn(u64) + panic::RefUnwindSafe) {
    let seeds = std::env::var("SEEDS").unwrap_or(format!("0..{usual}"));
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..42");
    for seed in first.parse::<u64>().expect("a first seed")..end.parse().expect("a last seed") {
        let outcome = panic::catch_unwind(|| scenario(seed));
        assert!(outcome.is_ok(), "replay with SEEDS={seed}..{}", seed + 1);
    }
}
