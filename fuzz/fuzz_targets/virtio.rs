//! A hostile virtio-net device. `usnet_devices`' tests run the same harness.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnet_testkit::virtio::fuzz_virtio(bytes);
});
