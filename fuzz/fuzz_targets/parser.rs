//! Fuzzes the parser and the switch. `usnetd`'s tests run the same harness on random scripts.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnet_testkit::fuzz_switch::run(bytes);
});
