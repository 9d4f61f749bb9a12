//! The settings of a sampling session.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::read::{choice, or_default};
use super::sources::Source;
use super::{At, Bytes, Invalid, Name, OneOrMany, Per, Process, Scope, Share, Span, When};
use crate::syntax::{self, CpuList, EventSpec, NameGlob, PathGlob};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const DEFAULT_EVERY: Duration = Duration::from_secs(60);
const DEFAULT_TOP: usize = 10;
const DEFAULT_CPU_BUDGET: f64 = 0.25;
const DEFAULT_STACK_SIZE: u32 = 16 << 10;
/// A record holds less than 64 KiB, of which the kernel leaves the copy what the other fields do not need.
const STACK_SIZES: std::ops::RangeInclusive<u64> = 512..=64 << 10;
const LARGEST_COPY: u64 = 65_528;
const MAX_RUNS_IN_WINDOW: u32 = 60;
const MAX_TOP: usize = 1000;
const MAX_SYSCALLS: usize = 128;
/// SPE's latency filter has 12 bits.
const MAX_MIN_LATENCY: u16 = 4095;

#[derive(Clone, Copy)]
enum Schedule {
    /// Samples for `duration` in every `every`.
    Periodic,
    /// Never stops. `every`, or else `duration`, says how often it publishes.
    Continuous,
}

/// How the settings of one kind of session differ from the others'.
struct KindRules {
    /// The keys that apply, besides those that every kind has.
    keys: &'static [&'static str],
    /// The keys that must be given, each with what it holds.
    required: &'static [(&'static str, &'static str)],
    stacks_by_default: bool,
    schedule: Schedule,
}

/// What a row of the table below has, unless it says otherwise.
const USUAL: KindRules = KindRules {
    keys: &[],
    required: &[],
    stacks_by_default: false,
    schedule: Schedule::Periodic,
};

/// Declares [`SessionKind`] from rows of a variant, its word in the file, and its rules.
macro_rules! session_kinds {
    ($($(#[$meta:meta])* $variant:ident = $word:literal => $rules:expr),* $(,)?) => {
        choice!(#[derive(Default)] SessionKind { $($(#[$meta])* $variant = $word),* });

        impl SessionKind {
            fn rules(self) -> KindRules {
                match self { $(Self::$variant => $rules),* }
            }
        }
    };
}

session_kinds! {
    #[default]
    Cpu = "cpu" => KindRules { keys: &["event", "frequency", "period", "unwind", "stack_size"], ..USUAL },
    Memory = "memory" => KindRules {
        keys: &["period", "operations", "event_filter", "min_latency", "jitter", "mode", "rank_by"],
        ..USUAL
    },
    Branch = "branch" => KindRules {
        keys: &["event", "frequency", "period", "branch_filter"],
        ..USUAL
    },
    Runqueue = "runqueue" => USUAL,
    Syscall = "syscall" => KindRules { keys: &["syscalls"], ..USUAL },
    Offcpu = "offcpu" => KindRules {
        keys: &["unwind", "stack_size"],
        stacks_by_default: true,
        ..USUAL
    },
    Function = "function" => KindRules {
        keys: &["functions"],
        required: &[("functions", "the names of the functions to time")],
        ..USUAL
    },
    Tscpu = "tscpu" => KindRules {
        keys: &["path", "firmware"],
        required: &[("path", "the folder of its slices")],
        stacks_by_default: true,
        schedule: Schedule::Continuous,
    },
}

impl SessionKind {
    /// Whether it has one of the keys that only some kinds have.
    pub fn has_key(self, key: &str) -> bool {
        self.rules().keys.contains(&key)
    }

    /// Whether a session of this kind has a key that must be given, so that [`Session::of`] alone cannot run.
    pub fn has_required_keys(self) -> bool {
        !self.rules().required.is_empty()
    }
}

choice!(#[derive(PartialOrd)] SymbolDepth { None = "none", Elf = "elf", Dwarf = "dwarf" });
choice!(Unwind { Auto = "auto", FramePointers = "frame-pointers" });
choice!(Operation { Load = "load", Store = "store", Branch = "branch" });
choice!(Mode { All = "all", User = "user", Kernel = "kernel" });
choice!(RankBy {
    Latency = "latency",
    Samples = "samples",
    LlcMisses = "llc_misses",
    TlbWalks = "tlb_walks",
    Mispredicts = "mispredicts",
});
choice!(
    SpeEvent {
        Retired = "retired",
        L1dRefill = "l1d_refill",
        TlbWalk = "tlb_walk",
        NotTaken = "not_taken",
        Mispredicted = "mispredicted",
        LlcMiss = "llc_miss",
        Remote = "remote",
        Misaligned = "misaligned",
    }
);
choice!(BranchFilter {
    Any = "any",
    AnyCall = "any_call",
    AnyReturn = "any_ret",
    Call = "call",
    IndirectCall = "ind_call",
    IndirectJump = "ind_jmp",
    Conditional = "cond",
    User = "u",
    Kernel = "k",
    Hypervisor = "hv",
    AbortTransaction = "abort_tx",
    InTransaction = "in_tx",
    NoTransaction = "no_tx",
});

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Session {
    /// The `session` label. The default is the kind.
    pub name: Option<At<Name>>,
    #[serde(deserialize_with = "or_default")]
    pub kind: SessionKind,
    /// The sampled event. The default is cycles, else cpu-clock.
    pub event: Option<At<EventSpec>>,
    /// Samples a second on each CPU.
    pub frequency: Option<At<NonZeroU64>>,
    /// Events or operations between samples.
    pub period: Option<At<NonZeroU64>>,
    /// The length of a run.
    duration: Option<At<Span>>,
    /// From one run's start to the next. Equal to `duration`, sampling never stops.
    every: Option<At<Span>>,
    /// The time whose runs the gauges and the profile describe. The default is the last run.
    window: Option<At<Span>>,
    /// Functions, or system calls, published for each cgroup.
    top: Option<At<usize>>,
    /// How many of the busiest cgroups get functions and histograms.
    pub busiest: Option<usize>,
    /// Collect call stacks.
    stacks: Option<At<bool>>,
    /// `auto` unwinds a copy of each stack by its files' tables. `frame-pointers` copies none.
    unwind: Option<At<Unwind>>,
    /// How much of each stack is copied, from 512 bytes to 64KiB.
    stack_size: Option<At<Bytes>>,
    /// The share of one core that the agent may spend on a run, past which the run ends early.
    cpu_budget: Option<Share>,
    pub symbols: Option<SymbolDepth>,
    /// Patterns of functions that are always published.
    pub watch: OneOrMany<NameGlob>,
    per: Option<At<OneOrMany<Per>>>,
    /// Globs. Samples of other cgroups are left out.
    cgroups: Option<OneOrMany<PathGlob>>,
    cpus: Option<OneOrMany<CpuList>>,
    /// Process ids or names. Samples of other processes than these and their children are left out.
    processes: OneOrMany<Process>,
    #[serde(deserialize_with = "or_default")]
    pub when: When,
    /// Memory: the operations to sample.
    pub operations: Option<At<OneOrMany<Operation>>>,
    /// Memory, SPE: keep only operations with all of these events.
    pub event_filter: Option<At<OneOrMany<SpeEvent>>>,
    /// Memory: keep only operations that took at least this many cycles.
    pub min_latency: Option<At<u16>>,
    /// Memory, SPE: vary the period at random.
    pub jitter: Option<At<bool>>,
    /// Memory: sample user code, the kernel or both.
    pub mode: Option<At<Mode>>,
    /// Memory: the weights that rank functions.
    pub rank_by: Option<At<OneOrMany<RankBy>>>,
    /// Branch: the branches to record, as in `perf record -j`.
    pub branch_filter: Option<At<OneOrMany<BranchFilter>>>,
    /// Syscall: the calls to time. The default is all.
    pub syscalls: Option<At<OneOrMany<syntax::Syscall>>>,
    /// Function: patterns of the functions to time.
    pub functions: Option<At<OneOrMany<NameGlob>>>,
    /// TS CPU: the folder that the profiler writes slices into.
    pub path: Option<At<PathBuf>>,
    /// TS CPU: the firmware's ELF file, for function names.
    pub firmware: Option<At<PathBuf>>,
}

impl Source for Session {
    type Word = SessionKind;

    fn from_word(kind: SessionKind) -> Self {
        Self::of(kind)
    }
}

/// A key that is set in the file.
struct GivenKey {
    name: &'static str,
    line: Option<u64>,
}

fn given<T>(name: &'static str, setting: &Option<At<T>>) -> Option<GivenKey> {
    let line = setting.as_ref()?.known_line();
    Some(GivenKey { name, line })
}

fn span(setting: &Option<At<Span>>) -> Option<Duration> {
    setting.as_ref().map(|span| span.0)
}

impl Session {
    pub fn of(kind: SessionKind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub fn name(&self) -> &str {
        self.name.as_ref().map_or(self.kind.word(), |name| &name.0)
    }

    pub fn duration(&self) -> Duration {
        match self.kind.rules().schedule {
            Schedule::Periodic => {
                span(&self.duration).unwrap_or(DEFAULT_DURATION.min(self.every()))
            }
            Schedule::Continuous => self.every(),
        }
    }

    pub fn every(&self) -> Duration {
        let default = match self.kind.rules().schedule {
            Schedule::Periodic => DEFAULT_EVERY,
            Schedule::Continuous => span(&self.duration).unwrap_or(DEFAULT_DURATION),
        };
        span(&self.every).unwrap_or(default)
    }

    pub fn top(&self) -> usize {
        self.top.as_ref().map_or(DEFAULT_TOP, |top| top.value)
    }

    pub fn stacks(&self) -> bool {
        match &self.stacks {
            Some(stacks) => stacks.value,
            None => self.kind.rules().stacks_by_default,
        }
    }

    pub fn window(&self) -> Option<Duration> {
        span(&self.window)
    }

    pub fn unwind(&self) -> Unwind {
        self.unwind.as_ref().map_or(Unwind::Auto, |way| way.value)
    }

    /// The kernel copies whole words.
    pub fn stack_size(&self) -> u32 {
        let size = |size: &At<Bytes>| size.0.min(LARGEST_COPY).next_multiple_of(8) as u32;
        self.stack_size.as_ref().map_or(DEFAULT_STACK_SIZE, size)
    }

    pub fn cpu_budget(&self) -> f64 {
        self.cpu_budget.map_or(DEFAULT_CPU_BUDGET, |share| share.0)
    }

    /// These settings, for what a recording holds: its stacks are read unless that is turned off.
    #[must_use]
    pub fn for_recording(mut self, top: Option<usize>, firmware: Option<PathBuf>) -> Self {
        self.stacks.get_or_insert(At::without_line(true));
        self.top = top.map(At::without_line).or(self.top);
        self.firmware = firmware.map(At::without_line).or(self.firmware);
        self
    }

    pub fn per(&self, per: Per) -> bool {
        match &self.per {
            Some(list) => list.contains(&per),
            None => per == Per::Cgroup,
        }
    }

    /// Leaves out the samples of all but one cgroup, with those below it.
    pub fn narrow_to_cgroup(&mut self, path: &str) -> Result<(), String> {
        self.cgroups = Some(OneOrMany(vec![PathGlob::literal(path)?]));
        Ok(())
    }

    pub fn scope(&self) -> Scope {
        Scope::new(self.cgroups.as_ref(), self.cpus.as_ref(), &self.processes)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        self.validate_keys_of_kind()?;
        self.validate_timing()?;
        self.validate_values()
    }

    /// The keys that are set, of those that only some kinds have.
    fn given_keys(&self) -> Vec<GivenKey> {
        let keys = [
            given("event", &self.event),
            given("frequency", &self.frequency),
            given("period", &self.period),
            given("unwind", &self.unwind),
            given("stack_size", &self.stack_size),
            given("branch_filter", &self.branch_filter),
            given("syscalls", &self.syscalls),
            given("functions", &self.functions),
            given("path", &self.path),
            given("firmware", &self.firmware),
            given("operations", &self.operations),
            given("event_filter", &self.event_filter),
            given("min_latency", &self.min_latency),
            given("jitter", &self.jitter),
            given("mode", &self.mode),
            given("rank_by", &self.rank_by),
        ];
        keys.into_iter().flatten().collect()
    }

    fn validate_keys_of_kind(&self) -> Result<(), Invalid> {
        let rules = self.kind.rules();
        let given = self.given_keys();
        if let Some(key) = given.iter().find(|key| !rules.keys.contains(&key.name)) {
            let kinds: Vec<_> = SessionKind::ALL
                .iter()
                .filter(|kind| kind.has_key(key.name))
                .map(|kind| kind.word())
                .collect();
            let reason = format!("applies only to sessions of kind {}", kinds.join(", "));
            return Err(Invalid::new(key.name, reason).at_line(key.line));
        }
        for (name, content) in rules.required {
            if !given.iter().any(|key| key.name == *name) {
                let reason = format!("a {} session needs {content}", self.kind.word());
                return Err(Invalid::new(name, reason));
            }
        }
        Ok(())
    }

    fn validate_timing(&self) -> Result<(), Invalid> {
        if self.duration() > self.every() {
            let reason = format!(
                "{} must be at most `every`, which is {}",
                humantime::format_duration(self.duration()),
                humantime::format_duration(self.every())
            );
            return Err(Invalid::new("duration", reason).at(self.duration.as_ref()));
        }
        if self.window() > Some(self.every().saturating_mul(MAX_RUNS_IN_WINDOW)) {
            let reason = format!("must be at most {MAX_RUNS_IN_WINDOW} times `every`");
            return Err(Invalid::new("window", reason).at(self.window.as_ref()));
        }
        if self.frequency.is_some() && self.period.is_some() {
            let reason = "set frequency or period, not both";
            return Err(Invalid::new("period", reason).at(self.period.as_ref()));
        }
        Ok(())
    }

    fn validate_values(&self) -> Result<(), Invalid> {
        if let Some(syscalls) = &self.syscalls
            && !(1..=MAX_SYSCALLS).contains(&syscalls.len())
        {
            let reason = format!("needs 1 to {MAX_SYSCALLS} names; leave it out for all calls");
            return Err(Invalid::new("syscalls", reason).at(Some(syscalls)));
        }
        if let Some(functions) = &self.functions {
            if functions.is_empty() {
                return Err(
                    Invalid::new("functions", "needs at least one name").at(Some(functions))
                );
            }
            if self.processes.is_empty() && self.cgroups.is_none() {
                let reason = "needs `processes` or `cgroups` too, to say whose functions they are";
                return Err(Invalid::new("functions", reason).at(Some(functions)));
            }
        }
        if let Some(weights) = &self.rank_by
            && weights.is_empty()
        {
            return Err(Invalid::new("rank_by", "needs at least one weight").at(Some(weights)));
        }
        if let Some(size) = &self.stack_size
            && !STACK_SIZES.contains(&size.0)
        {
            let reason = "must be from 512 bytes to 64KiB, such as 16KiB";
            return Err(Invalid::new("stack_size", reason).at(Some(size)));
        }
        if self.top() > MAX_TOP {
            let reason = format!("must be at most {MAX_TOP}");
            return Err(Invalid::new("top", reason).at(self.top.as_ref()));
        }
        if self.per(Per::Process) {
            let reason = "a session allows cpu and cgroup";
            return Err(Invalid::new("per", reason).at(self.per.as_ref()));
        }
        if let Some(latency) = &self.min_latency
            && latency.value > MAX_MIN_LATENCY
        {
            let reason = format!("must be at most {MAX_MIN_LATENCY}");
            return Err(Invalid::new("min_latency", reason).at(Some(latency)));
        }
        if let Some(operations) = &self.operations
            && operations.is_empty()
        {
            let reason = "needs load, store or branch";
            return Err(Invalid::new("operations", reason).at(Some(operations)));
        }
        Ok(())
    }
}
