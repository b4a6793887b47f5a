//! A hostile endpoint's writes to its shared ring. `usnet_devices`' tests run the same harness.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnet_testkit::queues::fuzz_ring(bytes);
});
