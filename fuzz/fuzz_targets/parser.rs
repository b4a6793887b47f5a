//! Runs `usnetd::switch::hostile::frames`, which that crate's own tests run too.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnetd::switch::hostile::frames(bytes);
});
