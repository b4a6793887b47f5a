//! Runs `usnet_devices::channel::ring::hostile::scribble`, which that crate's own tests run too.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnet_devices::channel::ring::hostile::scribble(bytes);
});
