//! The frames of language runtimes, read from the memory of their processes. That memory is hostile and private: every
//! walk, length and cache is bounded, and only names and lines are kept.

mod cache;
mod cpython;
mod hotspot;
mod instructions;
mod jumps;
mod lines;
mod memory;
mod processes;
mod recognise;
mod runtime;
mod sightings;
mod survey;
mod v8;

pub use processes::{Runtimes, Urgency};
use runtime::Runtime;
pub use survey::survey;

const RUNTIMES: [&dyn Runtime; 3] = [&hotspot::HotSpot, &cpython::CPython, &v8::V8];
