//! YAML to validated settings. The comments on the settings become the JSON Schema's descriptions.

mod group;
mod kubernetes;
mod otlp;
mod scope;
mod session;
mod value;
mod variables;
mod web;
mod yaml;

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

pub use group::{Engine, Group, Per, Preset};
pub use kubernetes::Kubernetes;
pub use otlp::{
    AttributeNames, ClientTls, Compression, Endpoint, HistogramStyle, Otlp, Protocol, Secret,
    Temporality,
};
pub use scope::{Process, Scope, When};
pub use session::{
    BranchFilter, Mode, Operation, RankBy, Session, SessionKind, SpeEvent, SymbolDepth,
};
use value::section;
pub use value::{At, Bytes, Listen, Name, OneOrMany, Share, Span};
pub use web::{ClientAuth, ServerTls, TlsVersion, Web};
pub use yaml::{parse_yaml, read_text};

use crate::model::Set;
use crate::syntax::{NameGlob, PathGlob};

const DEFAULT: &str = include_str!("default.yaml");
const MAX_SOURCES: usize = 256;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where to serve. `:9999` is every interface.
    pub listen: Listen,
    /// Counters are read at least this often.
    pub interval: Span,
    /// The `node` label. The default is `$NODE_NAME`, else the host's name.
    pub node: Option<String>,
    /// Close every event, to lend the PMU to another tool. Totals are kept.
    pub paused: bool,
    #[serde(deserialize_with = "section")]
    pub cgroups: Cgroups,
    #[serde(deserialize_with = "section")]
    pub kubernetes: Kubernetes,
    /// Counting groups. Absent means the default set, and `[]` none.
    counters: Option<Vec<At<Group>>>,
    /// Sampling sessions. Absent means the default set, and `[]` none.
    sessions: Option<Vec<At<Session>>>,
    /// Intel perfmon or Arm telemetry JSON files that give events their vendor names.
    #[serde(deserialize_with = "section")]
    pub event_files: Vec<PathBuf>,
    /// How far to name code, for sessions that do not say.
    pub symbols: SymbolDepth,
    /// Folders with debug files, searched before `/usr/lib/debug`.
    #[serde(deserialize_with = "section")]
    pub debug_dirs: Vec<PathBuf>,
    #[serde(deserialize_with = "section")]
    pub otlp: Otlp,
    #[serde(deserialize_with = "section")]
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cgroups {
    /// Globs. The default is every container and system service.
    pub include: Option<OneOrMany<PathGlob>>,
    pub exclude: OneOrMany<PathGlob>,
    /// Patterns of Kubernetes namespaces. If any is given, only pods in those are selected.
    pub namespaces: OneOrMany<NameGlob>,
    pub exclude_namespaces: OneOrMany<NameGlob>,
    pub engine: Engine,
    /// How long the final values of a removed cgroup stay.
    pub linger: Span,
    /// Cgroup switches a second on one CPU, past which the shared engine goes to a duty cycle.
    pub max_switch_rate: std::num::NonZeroU64,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Cgroups that one group counts.
    pub cgroups: usize,
    /// Lines on `/metrics`.
    pub series: usize,
    /// Memory for symbol tables.
    pub symbol_memory: Bytes,
    /// Series that each session may add in an hour by changing its top functions.
    pub new_series_per_hour: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Listen::default(),
            interval: Span(Duration::from_secs(5)),
            node: None,
            paused: false,
            cgroups: Cgroups::default(),
            kubernetes: Kubernetes::default(),
            counters: None,
            sessions: None,
            event_files: Vec::new(),
            symbols: SymbolDepth::Elf,
            debug_dirs: Vec::new(),
            otlp: Otlp::default(),
            limits: Limits::default(),
        }
    }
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
            max_switch_rate: const { std::num::NonZeroU64::new(500_000).unwrap() },
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cgroups: 2048,
            series: 50_000,
            symbol_memory: Bytes(24 << 20),
            new_series_per_hour: 10_000,
        }
    }
}

/// A setting that parses but cannot hold.
struct Invalid {
    key: &'static str,
    line: Option<u64>,
    reason: String,
}

impl Invalid {
    fn new(key: &'static str, line: Option<u64>, reason: impl Into<String>) -> Self {
        Self {
            key,
            line,
            reason: reason.into(),
        }
    }

    fn within<T>(self, list: &str, index: usize, item: &At<T>) -> String {
        format!(
            "{list}[{index}].{}: {} at line {}",
            self.key,
            self.reason,
            self.line.filter(|line| *line > 0).unwrap_or(item.line)
        )
    }
}

impl Config {
    /// Reads a file, or without one gives the embedded default. Paths in a file are relative to its folder.
    pub fn load(path: Option<&Path>) -> Result<Self, String> {
        let Some(path) = path else {
            return Self::parse("");
        };
        let parsed = read_text(path)
            .and_then(|text| variables::substitute(&text, &|name| std::env::var(name).ok()))
            .and_then(|text| Self::parse(&text));
        let mut config = parsed.map_err(|reason| format!("{}: {reason}", path.display()))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let sessions = config
            .sessions
            .iter_mut()
            .flatten()
            .map(|session| &mut session.value);
        let of_sessions = sessions
            .flat_map(|session| session.path.iter_mut().chain(&mut session.firmware))
            .map(|path| &mut path.value);
        let ClientTls {
            ca_file,
            cert_file,
            key_file,
        } = &mut config.otlp.tls;
        let of_otlp = [ca_file, cert_file, key_file]
            .into_iter()
            .flatten()
            .chain(config.otlp.header_files.values_mut());
        let of_kubernetes = [
            &mut config.kubernetes.log_links,
            &mut config.kubernetes.credentials,
        ];
        for path in config
            .event_files
            .iter_mut()
            .chain(&mut config.debug_dirs)
            .chain(of_sessions)
            .chain(of_otlp)
            .chain(of_kubernetes)
        {
            *path = folder.join(&path);
        }
        Ok(config)
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let mut config: Self = parse_yaml(text)?;
        let default: Self = parse_yaml(DEFAULT)?;
        let mut names = Set::default();
        let mut claim = |name: &str, line| {
            if names.len() >= MAX_SOURCES {
                return Err(Invalid::new(
                    "name",
                    line,
                    format!("at most {MAX_SOURCES} groups and sessions are allowed"),
                ));
            }
            let repeated = format!(
                "the name {name:?} is repeated; names must be unique across counters and sessions"
            );
            if names.insert(name.to_owned()) {
                Ok(())
            } else {
                Err(Invalid::new("name", line, repeated))
            }
        };
        for (index, group) in config.counters.iter().flatten().enumerate() {
            let checked = group
                .validate()
                .and_then(|()| claim(group.name(), group.name.as_ref().map(|name| name.line)));
            checked.map_err(|invalid| invalid.within("counters", index, group))?;
        }
        for (index, session) in config.sessions.iter().flatten().enumerate() {
            let line = session.name.as_ref().map(|name| name.line);
            let checked = session
                .validate()
                .and_then(|()| claim(session.name(), line));
            checked.map_err(|invalid| invalid.within("sessions", index, session))?;
        }
        // A default gives way to the user's own source of that name, so a release that adds one breaks no file.
        let groups = default
            .counters
            .into_iter()
            .flatten()
            .filter(|group| !names.contains(group.name()));
        config.counters.get_or_insert_with(|| groups.collect());
        let sessions = default
            .sessions
            .into_iter()
            .flatten()
            .filter(|session| !names.contains(session.name()));
        config.sessions.get_or_insert_with(|| sessions.collect());
        Ok(config)
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.counters.iter().flatten().map(|group| &group.value)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter().flatten().map(|session| &session.value)
    }
}

#[cfg(test)]
mod tests;
