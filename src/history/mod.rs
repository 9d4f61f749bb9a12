//! Finished runs to a bounded store of profiles, merged and compared on request.
//!
//! Nothing here opens an event or starts a thread.

mod bounded_merge;
mod coarsen;
mod compact;
mod compare;
mod disclose;
mod filter;
mod interval;
mod merge;
mod merged_tables;
mod span;
mod store;
#[cfg(test)]
mod tests;

pub use bounded_merge::BoundedMerge;
pub use compare::{Change, Comparison, Normalization, Verdict};
pub use filter::{Filter, Split};
pub use interval::{Interval, merge_measures, merge_stacks};
pub use span::{TimeSpan, parse_time};
pub use store::{Contents, History, SessionHistory};
