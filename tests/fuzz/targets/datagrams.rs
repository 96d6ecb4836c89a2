#![no_main]

use paceline_fuzz::datagrams::TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |data: &[u8]| { (TARGET.run)(data); });
