//! Runs `hostile::frames`, which the library's own tests run too.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| usnet_sockets::hostile::frames(bytes));
