//! Snapshots as OTLP requests.

mod baselines;
mod encoder;
#[cfg(test)]
mod tests;
mod tracker;

pub use encoder::{Batch, Encoder};
pub use tracker::{Due, SeriesKey, SeriesTracker};
