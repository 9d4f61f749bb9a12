//! The `cgroups` section: which cgroups are published, and how they are counted.

use std::num::NonZeroU64;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::list::word_globs;
use super::read::section_defaults;
use super::{Engine, OneOrMany, Span};
use crate::syntax::{NameGlob, PathGlob};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cgroups {
    /// Globs. The default is every container, service, virtual machine and Nomad task.
    pub include: Option<OneOrMany<PathGlob>>,
    /// Globs. One that ends in `/` excludes the cgroups below it too.
    #[serde(deserialize_with = "exclusions")]
    pub exclude: OneOrMany<PathGlob>,
    /// Patterns of Kubernetes namespaces. If any is given, only pods in those are selected.
    #[serde(deserialize_with = "word_globs")]
    pub namespaces: OneOrMany<NameGlob>,
    /// Patterns of Kubernetes namespaces whose pods are never selected.
    #[serde(deserialize_with = "word_globs")]
    pub exclude_namespaces: OneOrMany<NameGlob>,
    #[serde(deserialize_with = "default_of::engine")]
    pub engine: Engine,
    /// How long the final values of a removed cgroup stay.
    #[serde(deserialize_with = "default_of::linger")]
    pub linger: Span,
    /// Cgroup switches a second on one CPU, past which the shared engine counts only part of the time.
    #[serde(deserialize_with = "default_of::max_switch_rate")]
    pub max_switch_rate: NonZeroU64,
}

impl Default for Cgroups {
    fn default() -> Self {
        Self {
            include: None,
            exclude: OneOrMany::default(),
            namespaces: OneOrMany::default(),
            exclude_namespaces: OneOrMany::default(),
            engine: Engine::Auto,
            linger: Span(Duration::from_secs(120)),
            max_switch_rate: const { NonZeroU64::new(500_000).unwrap() },
        }
    }
}

section_defaults!(mod default_of for Cgroups {
    engine: Engine,
    linger: Span,
    max_switch_rate: NonZeroU64,
});

/// `/x/` means the whole tree. To include a tree its top is enough, since a cgroup's figures cover its descendants.
/// To exclude one, each of them must be excluded.
fn exclusions<'de, D: Deserializer<'de>>(yaml: D) -> Result<OneOrMany<PathGlob>, D::Error> {
    let OneOrMany(mut globs) = OneOrMany::<PathGlob>::deserialize(yaml)?;
    let descendants: Vec<_> = globs.iter().filter_map(PathGlob::descendants).collect();
    globs.extend(descendants);
    Ok(OneOrMany(globs))
}
