//! Turns a fuzzer's bytes into choices, weighted towards plausible values.

/// The fuzzer's bytes. Once they are used up, it yields zeros.
pub(crate) struct Choices<'a>(pub(crate) &'a [u8]);

impl Choices<'_> {
    pub(crate) fn byte(&mut self) -> usize {
        self.0.split_off_first().map_or(0, |&byte| byte.into())
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.byte() % choices.len()]
    }

    /// Mostly zero, a few bytes or a few segments; rarely a window or half the sequence space.
    pub(crate) fn size(&mut self) -> usize {
        self.pick(&[
            0,
            0,
            0,
            1,
            1,
            100,
            1460,
            1460,
            1460,
            1 << 12,
            1 << 16,
            1 << 24,
        ]) * self.byte().max(1)
    }

    /// `position` half the time, and otherwise mostly a position close to it.
    pub(crate) fn near(&mut self, position: usize) -> usize {
        match self.pick(&[0, 0, 0, 1, 1, 2]) {
            0 => position,
            1 => position.wrapping_add(self.size() / 16),
            _ => position.wrapping_sub(self.size() / 16),
        }
    }
}
