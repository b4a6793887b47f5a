//! Reads a fuzzer's bytes as choices that are mostly plausible.

/// The fuzzer's bytes. After the last come zeros.
pub(super) struct Choices<'a>(pub(super) &'a [u8]);

impl Choices<'_> {
    pub(super) fn byte(&mut self) -> usize {
        self.0.split_off_first().map_or(0, |&byte| byte.into())
    }

    pub(super) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.byte() % choices.len()]
    }

    /// Mostly nothing, or a few bytes or segments; now and then a window or half the number space.
    pub(super) fn size(&mut self) -> usize {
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

    /// `position` or, mostly not far from it, another.
    pub(super) fn near(&mut self, position: usize) -> usize {
        match self.pick(&[0, 0, 0, 1, 1, 2]) {
            0 => position,
            1 => position.wrapping_add(self.size() / 16),
            _ => position.wrapping_sub(self.size() / 16),
        }
    }
}
