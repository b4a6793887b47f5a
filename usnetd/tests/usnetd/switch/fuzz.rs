//! The fuzz harness, on random scripts.

use usnet_testkit::fuzz_switch::run;

#[test]
fn no_frames_break_a_promise() {
    let mut rng = fastrand::Rng::with_seed(5);
    let mut script = || Vec::from_iter((0..300).map(|_| rng.u8(..)));
    assert!((0..5000).map(|_| run(&script())).sum::<usize>() > 5000);
}
