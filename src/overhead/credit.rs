//! What one source has taken of one CPU's time, against what it may take.

/// The allowance of so long may be saved up. So a short burst is traced whole, and a lasting one is soon stopped.
const SAVINGS_TIME: f64 = 500e6;
/// The times in which the present load, and the published one, fade to 1/e.
const PRESENT_FADE: f64 = 20e6;
const PUBLISHED_FADE: f64 = 10e9;

/// An amount for each nanosecond, in which the past fades.
#[derive(Clone, Copy, Default)]
struct FadingRate {
    amount: f64,
    time: f64,
}

impl FadingRate {
    fn add(&mut self, amount: f64, time: f64, fade: f64) {
        let kept = (-time / fade).exp();
        self.amount = self.amount * kept + amount;
        self.time = self.time * kept + time;
    }

    fn rate(self) -> f64 {
        self.amount / self.time.max(1.0)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Credit {
    /// What was taken beyond the allowance. It is paid off as time passes.
    used: f64,
    present: FadingRate,
    taken: FadingRate,
    rested: FadingRate,
}

impl Credit {
    /// Takes in a time, in which the source took `spent` and was off for `rested`.
    pub fn pass(&mut self, time: f64, spent: f64, rested: f64, allowance: f64) {
        self.used = match allowance {
            f64::INFINITY => 0.0,
            _ => (self.used + spent - allowance * time).max(0.0),
        };
        self.present.add(spent, time, PRESENT_FADE);
        self.taken.add(spent, time, PUBLISHED_FADE);
        self.rested.add(rested, time, PUBLISHED_FADE);
    }

    /// What was taken beyond all that may be saved up.
    pub fn debt(&self, allowance: f64) -> f64 {
        (self.used - allowance * SAVINGS_TIME).max(0.0)
    }

    /// How long it takes until the savings are whole again.
    pub fn time_to_recover(&self, allowance: f64) -> f64 {
        self.used / allowance
    }

    pub fn present_load(&self) -> f64 {
        self.present.rate().min(1.0)
    }

    pub fn mean_load(&self) -> f64 {
        self.taken.rate().min(1.0)
    }

    /// The share of the time in which the source has lately been on.
    pub fn coverage(&self) -> f64 {
        (1.0 - self.rested.rate()).max(0.0)
    }
}
