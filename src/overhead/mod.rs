//! From event rates and costs to when each source may be on, and from its slices to estimates of its rests.
//!
//! Nothing here opens an event or reads a clock. Times are nanoseconds, and a load is a share of one CPU's time.

mod board;
mod credit;
mod governor;
mod scaling;
mod slowdown;

pub use board::{Board, Share};
pub use credit::Credit;
pub use governor::{Governor, Mode, SliceShape, Step};
pub use scaling::{Activity, RestScaler, Stretch};
pub use slowdown::Slowdown;
