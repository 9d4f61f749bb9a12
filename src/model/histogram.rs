//! A latency histogram with both classic and exponential buckets.

use serde::{Deserialize, Serialize};

/// Exponential buckets grow by 2^(2^-3), about 9%.
pub const NATIVE_SCALE: i32 = 3;

/// The layout of an `f64`.
const FRACTION_BITS: u32 = 52;
const EXPONENT_BIAS: i32 = 1023;

/// The fraction bits of 2^(k/8), for k = 0 to 7: where the buckets of one octave end.
const OCTAVE: [u64; 8] = [
    0,
    0x1_72B8_3C7D_517B,
    0x3_06FE_0A31_B715,
    0x4_BFDA_D536_2A27,
    0x6_A09E_667F_3BCD,
    0x8_ACE5_422A_A0DB,
    0xA_E89F_995A_D3AD,
    0xD_5818_DCFB_A487,
];

/// The index of a positive value's exponential bucket.
const fn exponential(value: f64) -> i32 {
    let exponent = (value.to_bits() >> FRACTION_BITS) as i32 - EXPONENT_BIAS;
    let fraction = value.to_bits() & ((1 << FRACTION_BITS) - 1);
    // Latencies vary at random, so a search that stopped early would be mispredicted.
    let mut bounds_below = 0;
    let mut index = 0;
    while index < OCTAVE.len() {
        bounds_below += (OCTAVE[index] < fraction) as i32;
        index += 1;
    }
    exponent * OCTAVE.len() as i32 + bounds_below
}

/// The same for the latencies that most hardware can count.
static FEW_CYCLES: [u8; 4096] = {
    let mut table = [0; 4096];
    let mut cycles = 1;
    while cycles < table.len() {
        table[cycles] = exponential(cycles as f64) as u8;
        cycles += 1;
    }
    table
};

/// What the recorded integers are, and so where the classic bounds lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    /// Bounds 8, 16, ... 4096.
    Cycles,
    /// Published in seconds, with bounds 4 µs, 16 µs, ... 4.19 s.
    Nanoseconds,
}

impl Scale {
    fn bounds(self) -> usize {
        match self {
            Self::Cycles => 10,
            Self::Nanoseconds => 11,
        }
    }

    fn bound(self, index: usize) -> u64 {
        match self {
            Self::Cycles => 8 << index,
            Self::Nanoseconds => 4000 << (2 * index),
        }
    }

    #[inline]
    fn bucket(self, value: u64) -> usize {
        let below = value.saturating_sub(1);
        let index = match self {
            Self::Cycles => 64 - (below >> 3).leading_zeros(),
            Self::Nanoseconds => (64 - (below / 4000).leading_zeros()).div_ceil(2),
        };
        self.bounds().min(index as usize)
    }

    #[inline]
    fn publish(self, value: u64) -> f64 {
        match self {
            Self::Cycles => value as f64,
            Self::Nanoseconds => value as f64 / 1e9,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    scale: Scale,
    sum: u64,
    classic: [u64; 12],
    zeros: u64,
    /// The index of the first bucket of `native`.
    first: i32,
    native: Vec<u64>,
}

impl Histogram {
    pub fn new(scale: Scale) -> Self {
        Self {
            scale,
            sum: 0,
            classic: [0; 12],
            zeros: 0,
            first: 0,
            native: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn record(&mut self, value: u64, times: u64) {
        self.sum = self.sum.saturating_add(value.saturating_mul(times));
        self.classic[self.scale.bucket(value)] += times;
        if value == 0 {
            self.zeros += times;
            return;
        }
        let index = match (self.scale, FEW_CYCLES.get(value as usize)) {
            (Scale::Cycles, Some(known)) => (*known).into(),
            _ => exponential(self.scale.publish(value)),
        };
        *self.slot(index) += times;
    }

    #[inline]
    fn slot(&mut self, index: i32) -> &mut u64 {
        if (index - self.first) as usize >= self.native.len() {
            self.widen(index);
        }
        &mut self.native[(index - self.first) as usize]
    }

    #[cold]
    fn widen(&mut self, index: i32) {
        if self.native.is_empty() {
            self.first = index;
        }
        if index < self.first {
            self.native
                .splice(0..0, std::iter::repeat_n(0, (self.first - index) as usize));
            self.first = index;
        }
        self.native
            .resize(self.native.len().max((index - self.first) as usize + 1), 0);
    }

    pub fn merge(&mut self, other: &Self) {
        self.sum = self.sum.saturating_add(other.sum);
        self.combine(other, |own, other| own + other);
    }

    /// What was recorded after `earlier`, an older state of this histogram.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut delta = self.clone();
        delta.sum = self.sum.saturating_sub(earlier.sum);
        delta.combine(earlier, u64::saturating_sub);
        delta
    }

    fn combine(&mut self, other: &Self, op: fn(u64, u64) -> u64) {
        self.zeros = op(self.zeros, other.zeros);
        for (own, other) in self.classic.iter_mut().zip(other.classic) {
            *own = op(*own, other);
        }
        for (index, count) in (other.first..).zip(&other.native) {
            let slot = self.slot(index);
            *slot = op(*slot, *count);
        }
    }

    pub fn count(&self) -> u64 {
        self.classic.iter().sum()
    }

    pub fn sum(&self) -> f64 {
        self.scale.publish(self.sum)
    }

    /// Each bucket's upper bound and its own count. The last bound is infinite.
    pub fn classic(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds =
            (0..self.scale.bounds()).map(|index| self.scale.publish(self.scale.bound(index)));
        bounds.chain([f64::INFINITY]).zip(self.classic)
    }

    /// The index of the first exponential bucket, and the counts from there on. Bucket `i` ends at 2^(i/8).
    pub fn native(&self) -> (i32, &[u64]) {
        (self.first, &self.native)
    }

    pub fn zeros(&self) -> u64 {
        self.zeros
    }

    /// The upper end of the exponential bucket that holds the quantile.
    pub fn quantile(&self, q: f64) -> f64 {
        let rank = (q * self.count() as f64).ceil() as u64;
        let mut seen = self.zeros;
        let mut end = 0.0;
        for (index, count) in (self.first..).zip(&self.native) {
            if seen >= rank {
                break;
            }
            seen += count;
            end = (f64::from(index) / 8.0).exp2();
        }
        end
    }

    /// Lines in the text exposition: the buckets, the sum and the count.
    pub fn lines(&self) -> usize {
        self.scale.bounds() + 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_lands_in_the_buckets_that_hold_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for scale in [Scale::Cycles, Scale::Nanoseconds] {
            let edges = (0..scale.bounds()).flat_map(|i| [scale.bound(i), scale.bound(i) + 1]);
            for value in edges.chain((0..5000).map(|_| 1 + (rng.u64(..) >> rng.u32(28..64)))) {
                let mut histogram = Histogram::new(scale);
                histogram.record(value, 1);
                let published = scale.publish(value);
                assert_eq!(
                    histogram
                        .classic()
                        .find(|(bound, _)| published <= *bound)
                        .unwrap()
                        .1,
                    1,
                    "{value}"
                );
                assert_eq!(
                    histogram.native().0,
                    (published.log2() * 8.0).ceil() as i32,
                    "{value}"
                );
            }
        }
    }

    #[test]
    fn merging_equals_recording_and_since_undoes_it() {
        let of = |values: &[u64]| {
            let mut histogram = Histogram::new(Scale::Cycles);
            for value in values {
                histogram.record(*value, 1);
            }
            histogram
        };
        let mut merged = of(&[300, 0]);
        merged.merge(&of(&[4, 9000]));
        assert_eq!(merged, of(&[4, 300, 9000, 0]));
        assert_eq!(merged.since(&of(&[300, 0])), of(&[4, 9000]));
        assert_eq!(merged.quantile(0.5), 4.0);
    }
}
