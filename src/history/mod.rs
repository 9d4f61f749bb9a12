//! Finished runs to a bounded store of profiles, merged and compared on request.
//!
//! Nothing here opens an event or starts a thread.

mod coarsen;
mod compare;
mod disclose;
mod filter;
mod interval;
mod merge;
mod packed;
mod span;
mod store;
#[cfg(test)]
mod tests;

pub use compare::{Change, Comparison, Normalization, Verdict};
pub use filter::{Filter, Split};
pub use interval::{Interval, merge_measures, merge_stacks};
pub use merge::BoundedMerge;
pub use span::{TimeSpan, parse_time};
pub use store::{Contents, History, SessionHistory};
