#![no_main]

use paceline_fuzz::frames::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |data: &[u8]| { (TARGET.run)(data); });
