//! Records to a [`crate::model::FinishedRun`]: the schedule, the live and recorded sources, and a file for each kind.
//!
//! Records go through a `pipeline`, which puts them in time order and keeps the tasks up to date. A kind's `decoder`
//! counts each sample in a `tally`. When the run ends, `naming` turns the tally's addresses into functions.

mod aux_stream;
mod buffer_sizes;
mod cachelines;
mod clocks;
mod cpu_events;
mod decoder;
mod file_records;
mod followers;
mod kinds;
mod live;
mod named_locations;
mod namer;
mod naming;
mod operation_log;
mod pairs;
mod perf_data;
mod pipeline;
mod plan;
mod pmu_times;
mod recording;
mod replay;
mod resting;
mod schedule;
mod session;
mod source;
mod stack_copies;
mod stack_counts;
mod stacks;
mod switch_rests;
mod tally;
mod wakeups;

pub use replay::{Replay, Replayed, ReplayedRun};
pub use session::{Assignment, Heartbeat, Reach, SessionThread};
pub use source::try_out;

pub fn names_functions(kind: crate::config::SessionKind) -> bool {
    kinds::of(kind).needs().code
}
