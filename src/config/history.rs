//! The `history` section: the finished runs that are kept for `/profiles` and the page.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::read::section_defaults;
use super::{Bytes, Span};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// How long a run is kept.
    #[serde(deserialize_with = "default_of::keep")]
    pub keep: Span,
    /// For all sessions. To stay within it, older runs are merged into coarser ones. 0 keeps none.
    #[serde(deserialize_with = "default_of::memory")]
    pub memory: Bytes,
}

impl Default for History {
    fn default() -> Self {
        Self {
            keep: Span(Duration::from_hours(1)),
            memory: Bytes(8 * bytesize::MIB),
        }
    }
}

section_defaults!(mod default_of for History {
    keep: Span,
    memory: Bytes,
});
