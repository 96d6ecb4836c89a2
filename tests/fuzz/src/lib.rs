//! Fuzz targets. Each carries what it has parsed on into the engine or the coordinator, since a
//! message that decodes can still be nonsense.
//!
//! `make fuzz` runs them. An input that it finds goes into `findings/TARGET`, where the tests
//! replay it.

pub mod arrays;
pub mod datagrams;
pub mod frames;
mod job;
pub mod roster;
pub mod session;

use std::{fs, path::PathBuf};

use serde::{Serialize, de::DeserializeOwned};

pub struct Target {
    pub name: &'static str,
    /// Returns true if it got as far as a sound input does.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    fn folder(&self, kind: &str) -> PathBuf {
        [env!("CARGO_MANIFEST_DIR"), kind, self.name].iter().collect()
    }

    /// Gives the fuzzer sound inputs to start from.
    pub fn sow(&self) {
        let corpus = self.folder("corpus");
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed)
                .expect("cargo fuzz makes the folder");
        }
    }
}

/// Reads an input as a script, as far as it is one.
fn steps<T: DeserializeOwned>(mut data: &[u8]) -> impl Iterator<Item = T> {
    let next = move || {
        let (step, rest) = postcard::take_from_bytes(data).ok()?;
        data = rest;
        Some(step)
    };
    std::iter::from_fn(next).take(32)
}

fn script<T: Serialize>(steps: &[T]) -> Vec<u8> {
    steps.iter().flat_map(|step| postcard::to_stdvec(step).expect("a step encodes")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGETS: [Target; 5] =
        [arrays::TARGET, datagrams::TARGET, frames::TARGET, roster::TARGET, session::TARGET];

    #[test]
    fn every_seed_gets_through_its_target_and_nothing_does_not() {
        for Target { name, run, seeds } in TARGETS {
            let stuck: Vec<_> = (0..).zip(seeds()).filter(|(_, seed)| !run(seed)).collect();
            assert!(stuck.is_empty() && !run(&[]), "{name}: {stuck:?}");
        }
    }

    #[test]
    fn no_past_finding_causes_a_panic() {
        let mut count = 0;
        for target in TARGETS {
            for entry in fs::read_dir(target.folder("findings")).into_iter().flatten() {
                let path = entry.unwrap().path();
                println!("{}", path.display());
                (target.run)(&fs::read(path).unwrap());
                count += 1;
            }
        }
        assert!(count > 0);
    }
}
