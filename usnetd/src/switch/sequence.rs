//! Comparisons of TCP sequence numbers, which wrap around (RFC 9293 §3.4).

/// Whether `low <= number <= high`, modulo 2³².
#[inline]
pub(crate) fn within(number: u32, low: u32, high: u32) -> bool {
    number.wrapping_sub(low) <= high.wrapping_sub(low)
}

#[inline]
pub(crate) fn later(a: u32, b: u32) -> u32 {
    if (b.wrapping_sub(a) as i32) > 0 { b } else { a }
}
