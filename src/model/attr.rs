//! The part of `perf_event_attr` that the agent sets or reads.

use perf_event_open_sys::bindings as sys;

/// A bit of the attr's flag word, by position.
#[derive(Clone, Copy, Debug)]
pub enum Flag {
    Disabled = 0,
    Inherit = 1,
    ExcludeUser = 4,
    ExcludeKernel = 5,
    ExcludeHv = 6,
    ExcludeIdle = 7,
    Mmap = 8,
    Comm = 9,
    Freq = 10,
    Task = 13,
    Watermark = 14,
    SampleIdAll = 18,
    ExcludeHost = 19,
    ExcludeGuest = 20,
    ExcludeCallchainKernel = 21,
    Mmap2 = 23,
    CommExec = 24,
    UseClockid = 25,
    ContextSwitch = 26,
    Ksymbol = 29,
    Cgroup = 32,
    BuildId = 34,
}

const PRECISE_SHIFT: u32 = 15;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    pub pmu: u32,
    /// `config` to `config4`.
    pub config: [u64; 5],
    /// A frequency if [`Flag::Freq`] is set.
    pub period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    /// The samples after which a reader is woken. With 0 that is when the ring is half full.
    pub wakeup: u32,
    pub branch_sample_type: u64,
    pub regs_user: u64,
    /// The bytes of the user stack that a sample copies.
    pub stack_user: u32,
    pub regs_intr: u64,
    pub clockid: i32,
}

impl Attr {
    pub fn new(pmu: u32, config: u64) -> Self {
        Self {
            pmu,
            config: [config, 0, 0, 0, 0],
            ..Self::default()
        }
    }

    pub fn software(config: u32) -> Self {
        Self::new(sys::PERF_TYPE_SOFTWARE, config.into())
    }

    #[must_use]
    pub fn with(mut self, flags: &[Flag]) -> Self {
        for flag in flags {
            self.flags |= 1 << *flag as u32;
        }
        self
    }

    #[must_use]
    pub fn without(mut self, flag: Flag) -> Self {
        self.flags &= !(1 << flag as u32);
        self
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.flags >> flag as u32 & 1 == 1
    }

    /// Whether samples carry this `PERF_SAMPLE_*` field.
    #[inline]
    pub fn samples(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    #[must_use]
    pub fn sampling(mut self, fields: u32) -> Self {
        self.sample_type |= u64::from(fields);
        self
    }

    /// The events that one sample stands for. `None` if the kernel varies that to keep a frequency.
    pub fn fixed_period(&self) -> Option<u64> {
        (!self.has(Flag::Freq)).then_some(self.period)
    }

    pub fn precise(&self) -> u8 {
        (self.flags >> PRECISE_SHIFT & 3) as u8
    }

    #[must_use]
    pub fn with_precise(mut self, level: u8) -> Self {
        self.flags = self.flags & !(3 << PRECISE_SHIFT) | u64::from(level & 3) << PRECISE_SHIFT;
        self
    }

    /// `cpu-clock` or `task-clock`.
    pub fn is_clock(&self) -> bool {
        self.pmu == sys::PERF_TYPE_SOFTWARE
            && self.config[0] <= sys::PERF_COUNT_SW_TASK_CLOCK.into()
    }

    /// Whether the event needs a hardware counter, and so may be multiplexed.
    pub fn is_hardware(&self) -> bool {
        !matches!(
            self.pmu,
            sys::PERF_TYPE_SOFTWARE | sys::PERF_TYPE_TRACEPOINT
        )
    }
}
