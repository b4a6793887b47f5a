//! Runs `usnet_testkit::stack::relay::fuzz`, which `usnet_stack`'s tests run too.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    usnet_testkit::stack::relay::fuzz(bytes);
});
