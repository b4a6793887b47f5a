//! Runs `usnetd::forwarder::hostile::messages`, which that crate's own tests run too.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnetd::forwarder::hostile::messages(bytes);
});
