//! The parts of the `pmuscope` binary. This library is internal: it is public only for the tests, and any release may change it.
#![doc(hidden)]

pub mod model;
pub mod syntax;
pub mod config;
pub mod decode;
pub mod host;
pub mod identity;
pub mod kernel;
pub mod events;
pub mod count;
pub mod symbols;
pub mod sample;
pub mod export;
pub mod agent;
pub mod cli;
