//! Snapshots and profiles as OTLP requests.

mod attributes;
mod baselines;
mod encoder;
mod profiles;
#[cfg(test)]
mod tests;
mod tracker;

pub use attributes::Origin;
pub use encoder::{Batch, Encoder};
pub use profiles::encode_profile;
pub use tracker::{Due, SeriesKey, SeriesTracker};
