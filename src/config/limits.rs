//! The `limits` section: bounds on what the agent holds and publishes.

use schemars::JsonSchema;
use serde::Deserialize;

use super::read::section_defaults;
use super::{Bytes, Share};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Cgroups that one group counts.
    #[serde(deserialize_with = "default_of::cgroups")]
    pub cgroups: usize,
    /// Lines on `/metrics`.
    #[serde(deserialize_with = "default_of::series")]
    pub series: usize,
    /// Memory for symbol tables.
    #[serde(deserialize_with = "default_of::symbol_memory")]
    pub symbol_memory: Bytes,
    /// Series that each session may add in an hour by changing its top functions.
    #[serde(deserialize_with = "default_of::new_series_per_hour")]
    pub new_series_per_hour: usize,
    /// The share of each CPU's time that all sources together may take at switches and calls. At 100% none rests.
    #[serde(deserialize_with = "default_of::overhead")]
    pub overhead: Share,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cgroups: 2048,
            series: 50_000,
            symbol_memory: Bytes(24 * bytesize::MIB),
            new_series_per_hour: 10_000,
            overhead: Share(0.01),
        }
    }
}

section_defaults!(mod default_of for Limits {
    cgroups: usize,
    series: usize,
    symbol_memory: Bytes,
    new_series_per_hour: usize,
    overhead: Share,
});

impl Limits {
    /// Elsewhere 0 often means no limit. Here it would shed every series, which nobody means.
    pub(super) fn replace_zero_series(&mut self, warnings: &mut Vec<String>) {
        if self.series == 0 {
            self.series = Self::default().series;
            warnings.push(format!(
                "limits.series: 0 does not lift the limit, so the default of {} is used",
                self.series
            ));
        }
    }
}
