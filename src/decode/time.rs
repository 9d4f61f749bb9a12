//! Converts ticks of the hardware's counter to perf's clock.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeConversion {
    pub shift: u32,
    pub mult: u64,
    pub zero: u64,
    /// The reference reading and the mask of a counter narrower than 64 bits.
    pub short: Option<(u64, u64)>,
}

impl TimeConversion {
    #[inline]
    pub fn nanoseconds(&self, ticks: u64) -> u64 {
        let ticks = match self.short {
            Some((reference, mask)) => reference.wrapping_add(ticks.wrapping_sub(reference) & mask),
            None => ticks,
        };
        let scaled = (u128::from(ticks) * u128::from(self.mult)) >> (self.shift % u64::BITS);
        self.zero.wrapping_add(scaled as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_counter_is_extended_past_its_wrap() {
        let at_25_mhz = TimeConversion {
            shift: 21,
            mult: 40 << 21,
            zero: 7,
            short: None,
        };
        assert_eq!(at_25_mhz.nanoseconds(1 << 50), (40 << 50) + 7);
        let short = TimeConversion {
            short: Some((0xfff0, 0xffff)),
            ..at_25_mhz
        };
        assert_eq!(short.nanoseconds(0x10), 0x10010 * 40 + 7);
    }
}
