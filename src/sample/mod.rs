//! Sessions: their schedule, their sources (live and recorded), and the histograms and top-N that they make.

mod blocked;
mod cachelines;
mod hot;
mod kinds;
mod leaves;
mod live;
mod namer;
mod naming;
mod order;
mod pipeline;
mod publish;
mod recording;
mod replay;
mod run;
mod schedule;
mod sessions;
mod space;
mod tally;
mod tasks;
mod top;
mod trace;

pub use replay::{Replay, Replayed};
pub use sessions::Sessions;
