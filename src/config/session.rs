//! The settings of a sampling session.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::value::{choice, section};
use super::{At, Invalid, Name, OneOrMany, Per, Process, Scope, Share, Span, When};
use crate::syntax::{self, CpuList, EventSpec, NameGlob, PathGlob};

choice!(#[derive(Default)] SessionKind {
    #[default]
    Cpu = "cpu",
    Memory = "memory",
    Branch = "branch",
    Runqueue = "runqueue",
    Syscall = "syscall",
    Offcpu = "offcpu",
    Tscpu = "tscpu",
});
choice!(#[derive(PartialOrd)] SymbolDepth { None = "none", Elf = "elf", Dwarf = "dwarf" });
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
    /// Functions, or system calls, published for each cgroup.
    top: Option<At<usize>>,
    /// How many of the busiest cgroups get functions and histograms.
    pub busiest: Option<usize>,
    /// Collect frame-pointer call chains.
    stacks: Option<At<bool>>,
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
    #[serde(deserialize_with = "section")]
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
    /// TS CPU: the folder that the profiler writes slices into.
    pub path: Option<At<PathBuf>>,
    /// TS CPU: the firmware's ELF file, for function names.
    pub firmware: Option<At<PathBuf>>,
}

fn line<T>(setting: &Option<At<T>>) -> Option<u64> {
    setting.as_ref().map(|setting| setting.line)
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

    /// A folder is followed without a break.
    pub fn duration(&self) -> Duration {
        if self.kind == SessionKind::Tscpu {
            return self.every();
        }
        let default =
            Duration::from_secs(10).min(self.every.as_ref().map_or(Duration::MAX, |every| every.0));
        self.duration
            .as_ref()
            .map_or(default, |duration| duration.0)
    }

    pub fn every(&self) -> Duration {
        let default = if self.kind == SessionKind::Tscpu {
            self.duration
                .as_ref()
                .map_or(Duration::from_secs(10), |span| span.0)
        } else {
            Duration::from_secs(60)
        };
        self.every.as_ref().map_or(default, |every| every.0)
    }

    pub fn top(&self) -> usize {
        self.top.as_ref().map_or(10, |top| top.value)
    }

    pub fn stacks(&self) -> bool {
        self.stacks.as_ref().map_or(
            matches!(self.kind, SessionKind::Offcpu | SessionKind::Tscpu),
            |stacks| stacks.value,
        )
    }

    pub fn cpu_budget(&self) -> f64 {
        self.cpu_budget.map_or(0.25, |share| share.0)
    }

    /// These settings, for what a recording holds: its stacks are read unless that is turned off.
    #[must_use]
    pub fn for_recording(mut self, top: Option<usize>, firmware: Option<PathBuf>) -> Self {
        self.firmware = firmware
            .map(|value| At { value, line: 0 })
            .or(self.firmware);
        self.stacks.get_or_insert(At {
            value: true,
            line: 0,
        });
        self.top = top.map(|value| At { value, line: 0 }).or(self.top);
        self
    }

    pub fn per(&self, per: Per) -> bool {
        self.per
            .as_ref()
            .map_or(per == Per::Cgroup, |list| list.contains(&per))
    }

    pub fn scope(&self) -> Scope {
        Scope::new(self.cgroups.as_ref(), self.cpus.as_ref(), &self.processes)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        use SessionKind::*;
        let keys: &[(_, _, &[SessionKind])] = &[
            ("event", line(&self.event), &[Cpu, Branch]),
            ("frequency", line(&self.frequency), &[Cpu, Branch]),
            ("period", line(&self.period), &[Cpu, Memory, Branch]),
            ("branch_filter", line(&self.branch_filter), &[Branch]),
            ("syscalls", line(&self.syscalls), &[Syscall]),
            ("path", line(&self.path), &[Tscpu]),
            ("firmware", line(&self.firmware), &[Tscpu]),
            ("operations", line(&self.operations), &[Memory]),
            ("event_filter", line(&self.event_filter), &[Memory]),
            ("min_latency", line(&self.min_latency), &[Memory]),
            ("jitter", line(&self.jitter), &[Memory]),
            ("mode", line(&self.mode), &[Memory]),
            ("rank_by", line(&self.rank_by), &[Memory]),
        ];
        if let Some((key, line, kinds)) = keys
            .iter()
            .find(|(_, line, kinds)| line.is_some() && !kinds.contains(&self.kind))
        {
            let kinds: Vec<_> = kinds.iter().map(|kind| kind.word()).collect();
            return Err(Invalid::new(
                key,
                *line,
                format!("applies only to sessions of kind {}", kinds.join(", ")),
            ));
        }
        if self.duration() > self.every() {
            let (duration, every) = (
                humantime::format_duration(self.duration()),
                humantime::format_duration(self.every()),
            );
            return Err(Invalid::new(
                "duration",
                line(&self.duration),
                format!("{duration} must be at most `every`, which is {every}"),
            ));
        }
        let checks = [
            (
                self.frequency.is_some() && self.period.is_some(),
                "period",
                line(&self.period),
                "set frequency or period, not both",
            ),
            (
                self.kind == Tscpu && self.path.is_none(),
                "path",
                None,
                "a tscpu session needs the folder of its slices",
            ),
            (
                self.syscalls
                    .as_ref()
                    .is_some_and(|list| !(1..=128).contains(&list.len())),
                "syscalls",
                line(&self.syscalls),
                "needs 1 to 128 names; leave it out for all calls",
            ),
            (
                self.rank_by.as_ref().is_some_and(|list| list.is_empty()),
                "rank_by",
                line(&self.rank_by),
                "needs at least one weight",
            ),
            (
                self.top() > 1000,
                "top",
                line(&self.top),
                "must be at most 1000",
            ),
            (
                self.per(Per::Process),
                "per",
                line(&self.per),
                "a session allows cpu and cgroup",
            ),
            (
                self.min_latency
                    .as_ref()
                    .is_some_and(|min| min.value > 4095),
                "min_latency",
                line(&self.min_latency),
                "must be at most 4095",
            ),
            (
                self.operations.as_ref().is_some_and(|list| list.is_empty()),
                "operations",
                line(&self.operations),
                "needs load, store or branch",
            ),
        ];
        checks
            .into_iter()
            .find(|check| check.0)
            .map_or(Ok(()), |(_, key, line, reason)| {
                Err(Invalid::new(key, line, reason))
            })
    }
}
