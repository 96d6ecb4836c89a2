#![no_main]

use libfuzzer_sys::Corpus;
use paceline_fuzz::roster::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |data: &[u8]| -> Corpus {
    // Otherwise the corpus fills with ways to break JSON, which is serde's business.
    if (TARGET.run)(data) { Corpus::Keep } else { Corpus::Reject }
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    paceline_fuzz::roster::change_number(data, size, most, seed)
        .unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(data, size, most))
});
