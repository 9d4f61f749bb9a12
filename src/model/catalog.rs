//! The one catalog of metric names, units and help.

use serde::{Deserialize, Serialize};

use super::Scale;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram(Scale),
}

macro_rules! catalog {
    ($($id:ident: $kind:expr, $name:literal, $unit:literal, $help:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Family { $($id),* }

        impl Family {
            pub const ALL: &[Family] = &[$(Family::$id),*];

            #[inline]
            pub fn kind(self) -> Kind {
                use Kind::*;
                match self { $(Family::$id => $kind),* }
            }

            /// The name without `_total`. It is the OTLP name too: it already ends in its unit's word,
            /// so Prometheus's translation adds nothing but `_total`.
            pub fn stem(self) -> &'static str {
                match self { $(Family::$id => $name),* }
            }

            /// The UCUM unit, for OTLP.
            pub fn unit(self) -> &'static str {
                match self { $(Family::$id => $unit),* }
            }

            pub fn help(self) -> &'static str {
                match self { $(Family::$id => $help),* }
            }
        }
    };
}

catalog! {
    CpuEvents: Counter, "pmuscope_cpu_events", "{event}", "Events counted on a CPU, scaled for multiplexing.";
    CgroupEvents: Counter, "pmuscope_cgroup_events", "{event}", "Events counted in a cgroup and its descendants, over all CPUs.";
    ProcessEvents: Counter, "pmuscope_process_events", "{event}", "Events counted in chosen processes, their threads and children.";
    UncoreEvents: Counter, "pmuscope_uncore_events", "{event}", "Events counted by a PMU outside the cores.";
    Coverage: Gauge, "pmuscope_coverage_ratio", "1", "Share of the last interval that was really counted.";
    Derived: Gauge, "pmuscope_derived", "", "A formula over the counts of the last minute.";
    CgroupNesting: Gauge, "pmuscope_cgroup_nesting_info", "", "A cgroup whose figures are also part of those of another that is published.";
    GroupInfo: Gauge, "pmuscope_group_info", "", "The engine that counts a group per cgroup.";
    HotSamples: Gauge, "pmuscope_hot_function_samples", "{sample}", "Samples in a function during the last finished run, or the session's window.";
    HotShare: Gauge, "pmuscope_hot_function_share_ratio", "1", "A function's own share of the cgroup's weight in the last finished run, or the session's window.";
    HotInclusiveShare: Gauge, "pmuscope_hot_function_inclusive_share_ratio", "1", "Share of the cgroup's weight with the function anywhere on the stack.";
    HotLatency: Gauge, "pmuscope_hot_function_latency_cycles", "{cycle}", "Mean latency of a function's sampled memory operations.";
    FunctionCpuSeconds: Counter, "pmuscope_function_cpu_seconds", "s", "A function's sampled share of the cgroup's CPU time that runs vouch for.";
    MemoryLatency: Histogram(Scale::Cycles), "pmuscope_memory_latency_cycles", "{cycle}", "Latency of sampled memory operations.";
    MemoryOperations: Counter, "pmuscope_memory_operations", "{sample}", "Sampled operations, with or without a latency.";
    MemoryTlbWalks: Counter, "pmuscope_memory_tlb_walks", "{sample}", "Sampled operations that walked the page tables.";
    MemoryRemote: Counter, "pmuscope_memory_remote_accesses", "{sample}", "Sampled operations served by another socket.";
    MemoryMispredicts: Counter, "pmuscope_memory_mispredicts", "{sample}", "Sampled branches that were mispredicted.";
    MemoryContended: Counter, "pmuscope_memory_contended_hits", "{sample}", "Sampled operations that hit a modified line or a peer's cache.";
    MemorySaturated: Counter, "pmuscope_memory_saturated_latencies", "{sample}", "Sampled operations whose latency counter reached its top value.";
    RunqueueLatency: Histogram(Scale::Nanoseconds), "pmuscope_runqueue_latency_seconds", "s", "Time from wake-up or preemption until a task ran.";
    RunqueueCaused: Counter, "pmuscope_runqueue_caused_seconds", "s", "Time that tasks of other cgroups waited for a CPU that this one held.";
    RunqueueThrottled: Counter, "pmuscope_runqueue_throttled_seconds", "s", "Time that a cgroup's own quota held it back while the session ran.";
    SyscallLatency: Histogram(Scale::Nanoseconds), "pmuscope_syscall_latency_seconds", "s", "Duration of system calls.";
    SyscallUnfinished: Counter, "pmuscope_syscall_unfinished_seconds", "s", "Time seen in system calls whose end was not seen.";
    OffcpuSeconds: Counter, "pmuscope_offcpu_seconds", "s", "Time for which threads were seen blocked, by what they waited for.";
    FunctionLatency: Histogram(Scale::Nanoseconds), "pmuscope_function_latency_seconds", "s", "Duration of calls of chosen functions.";
    TscpuEvents: Counter, "pmuscope_tscpu_events", "{event}", "Events counted by the task-scheduler CPU of an Ascend NPU.";
    SessionSamples: Counter, "pmuscope_session_samples", "{sample}", "Samples taken by a session.";
    SessionActiveSeconds: Counter, "pmuscope_session_active_seconds", "s", "Time that a session's samples cover.";
    SessionCoverage: Gauge, "pmuscope_session_coverage_ratio", "1", "Share of the time in which a session was on, on the CPU where that is least.";
    Overhead: Gauge, "pmuscope_overhead_ratio", "1", "Estimated share of the worst CPU's time that a source takes at switches and calls.";
    RestingCpus: Gauge, "pmuscope_resting_cpus", "{cpu}", "CPUs on which a source is on only in slices, to stay within the overhead budget.";
    SessionPeriod: Gauge, "pmuscope_session_period", "{event}", "Events or operations that one sample stands for.";
    SessionNamed: Gauge, "pmuscope_session_named_ratio", "1", "Share of the samples of the last run, or the window, that got a function name.";
    SessionCompleteStacks: Gauge, "pmuscope_session_complete_stack_ratio", "1", "Share of the user stacks of the last run, or the window, that reach their root.";
    RuntimeProcesses: Gauge, "pmuscope_runtime_processes", "{process}", "Sampled processes that have a language runtime, by whether its functions can be read.";
    Sessions: Counter, "pmuscope_sessions", "{run}", "Runs of a session, by result.";
    SessionInfo: Gauge, "pmuscope_session_info", "", "How a session samples.";
    HostInfo: Gauge, "pmuscope_host_info", "", "The machine that the agent runs on.";
    BuildInfo: Gauge, "pmuscope_build_info", "", "The agent's version.";
    Dropped: Counter, "pmuscope_dropped", "", "What was lost or shed, by source and reason.";
    SourceState: Gauge, "pmuscope_source_state", "", "1 for the current state of a group or session.";
    Paused: Gauge, "pmuscope_paused", "", "1 while all collection is paused.";
    ConfigReloadSuccessful: Gauge, "pmuscope_config_last_reload_successful", "", "0 if the config file was refused, and an older one is still running.";
    Pushes: Counter, "pmuscope_otlp_pushes", "{push}", "OTLP pushes, by result.";
    ProfileRequests: Counter, "pmuscope_profile_requests", "{request}", "Requests that push profiles, by store and result.";
    PushedSamples: Counter, "pmuscope_pushed_samples", "{sample}", "Samples in the profiles that a store has taken.";
    SymbolMemory: Gauge, "pmuscope_symbol_memory_bytes", "By", "Memory held by cached symbol and unwind tables.";
    HistoryMemory: Gauge, "pmuscope_history_memory_bytes", "By", "Memory held by the history of runs.";
    ProcessCpuSeconds: Counter, "process_cpu_seconds", "s", "CPU time that the agent used.";
    ProcessResident: Gauge, "process_resident_memory_bytes", "By", "The agent's resident memory.";
    ProcessOpenFds: Gauge, "process_open_fds", "{descriptor}", "Descriptors that the agent holds.";
    ProcessMaxFds: Gauge, "process_max_fds", "{descriptor}", "The agent's limit on descriptors.";
    ProcessStart: Gauge, "process_start_time_seconds", "s", "When the agent started, in seconds since 1970.";
}

impl Family {
    /// The name that Prometheus shows.
    pub fn name(self) -> String {
        let suffix = if self.kind() == Kind::Counter {
            "_total"
        } else {
            ""
        };
        format!("{}{suffix}", self.stem())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prometheus_translates_every_otlp_name_to_the_scraped_one() {
        for family in Family::ALL {
            let mut words: Vec<_> = family.stem().split('_').collect();
            let unit = match (family.unit(), family.kind()) {
                ("s", _) => Some("seconds"),
                ("By", _) => Some("bytes"),
                ("1", Kind::Gauge) => Some("ratio"),
                _ => None,
            };
            words.extend(unit.filter(|word| !words.contains(word)));
            if family.kind() == Kind::Counter {
                words.retain(|word| *word != "total");
                words.push("total");
            }
            assert_eq!(words.join("_"), family.name());
        }
    }

    #[test]
    fn every_family_is_in_the_manual() {
        let manual = include_str!("../../docs/metrics.md");
        for family in Family::ALL {
            assert!(
                manual.contains(&format!("`{}`", family.name())),
                "{}",
                family.name()
            );
        }
    }
}
