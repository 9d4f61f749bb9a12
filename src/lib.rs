//! The parts of the `pmuscope` binary. This library is internal: it is public only for the tests, and any release may change it.
#![doc(hidden)]

pub mod agent;
pub mod cli;
pub mod config;
pub mod count;
pub mod decode;
pub mod events;
pub mod export;
pub mod history;
pub mod host;
pub mod identity;
pub mod kernel;
pub mod model;
pub mod overhead;
pub mod runtimes;
pub mod sample;
pub mod series;
pub mod symbols;
pub mod syntax;
pub mod tasks;
pub mod unwind;
