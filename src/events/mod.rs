//! Event names, presets and formulas, resolved against a host.

mod presets;
mod resolve;
mod vendor;

pub use presets::{Recipe, recipe};
pub use resolve::{Entry, Home, Origin, Resolved, Resolver};
