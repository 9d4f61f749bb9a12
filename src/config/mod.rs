//! YAML to validated settings. The comments on the settings become the JSON Schema's descriptions.

mod cgroups;
mod debuginfod;
mod destination;
mod group;
mod hints;
mod history;
mod invalid;
mod key_path;
mod kubernetes;
mod languages;
mod limits;
mod lint;
mod list;
mod otel_variables;
mod otlp;
mod pyroscope;
mod quotes;
mod read;
mod scalars;
mod scope;
mod session;
mod sources;
mod value;
mod variables;
mod web;
mod yaml;

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

pub use cgroups::Cgroups;
pub use debuginfod::Debuginfod;
pub use destination::{ClientTls, Compression, Destination, Endpoint, Protocol, Secret};
pub use group::{Engine, Group, Per, Preset};
pub use history::History;
use invalid::Invalid;
pub use kubernetes::Kubernetes;
pub use limits::Limits;
pub use list::OneOrMany;
pub use otlp::{AttributeNames, HistogramStyle, Otlp, OtlpPush, Signal, Temporality};
pub use pyroscope::Pyroscope;
use read::{or_default, section_defaults};
pub use scope::{Process, Scope, When};
pub use session::{
    BranchFilter, Mode, Operation, RankBy, Session, SessionKind, SpeEvent, SymbolDepth, Unwind,
};
use sources::Sources;
pub use value::{At, Bytes, Listen, Name, Share, Span};
pub use web::{ClientAuth, Curve, Pem, RateLimit, ServerTls, TlsVersion, Web};
pub use yaml::{parse_yaml, read_text};

use crate::model::{Language, Set, printable};

const DEFAULT_SOURCES: &str = include_str!("default.yaml");
const MAX_SOURCES: usize = 256;
/// Warnings past this many are counted, and not logged.
const MAX_WARNINGS: usize = 50;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where to serve. `:9999` is every interface.
    #[serde(deserialize_with = "or_default")]
    pub listen: Listen,
    /// Counters are read at least this often.
    #[serde(deserialize_with = "default_of::interval")]
    pub interval: Span,
    /// The `node` label. The default is `$NODE_NAME`, else the host's name.
    pub node: Option<String>,
    /// Close every event, to lend the PMU to another tool. Totals are kept.
    #[serde(deserialize_with = "or_default")]
    pub paused: bool,
    #[serde(deserialize_with = "or_default")]
    pub cgroups: Cgroups,
    #[serde(deserialize_with = "or_default")]
    pub kubernetes: Kubernetes,
    /// Counting groups. Absent means the default set, and `[]` none.
    counters: Option<Sources<Group>>,
    /// Sampling sessions. Absent means the default set, and `[]` none.
    sessions: Option<Sources<Session>>,
    /// Intel perfmon or Arm telemetry JSON files that give events their vendor names.
    #[serde(deserialize_with = "list::paths")]
    #[schemars(with = "OneOrMany<PathBuf>")]
    pub event_files: Vec<PathBuf>,
    /// How far to name code, for sessions that do not say.
    #[serde(deserialize_with = "default_of::symbols")]
    pub symbols: SymbolDepth,
    /// Folders with debug files, searched before `/usr/lib/debug`.
    #[serde(deserialize_with = "list::paths")]
    #[schemars(with = "OneOrMany<PathBuf>")]
    pub debug_dirs: Vec<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub debuginfod: Debuginfod,
    /// The runtimes whose functions are read from the memory of their processes. `[]` reads no process's memory.
    #[serde(deserialize_with = "default_of::languages")]
    pub languages: OneOrMany<Language>,
    #[serde(deserialize_with = "or_default")]
    pub history: History,
    #[serde(deserialize_with = "or_default")]
    pub otlp: Otlp,
    #[serde(deserialize_with = "or_default")]
    pub pyroscope: Pyroscope,
    #[serde(deserialize_with = "or_default")]
    pub limits: Limits,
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
            debuginfod: Debuginfod::default(),
            languages: OneOrMany(Language::ALL.into()),
            history: History::default(),
            otlp: Otlp::default(),
            pyroscope: Pyroscope::default(),
            limits: Limits::default(),
        }
    }
}

section_defaults!(mod default_of for Config {
    interval: Span,
    symbols: SymbolDepth,
    languages: OneOrMany<Language>,
});

/// The names of groups and sessions, which share one namespace.
#[derive(Default)]
struct SourceNames(Set<String>);

impl SourceNames {
    fn claim(&mut self, name: &str, setting: Option<&At<Name>>) -> Result<(), Invalid> {
        if self.0.len() >= MAX_SOURCES {
            let reason = format!("at most {MAX_SOURCES} groups and sessions are allowed");
            return Err(Invalid::new("name", reason).at(setting));
        }
        if !self.0.insert(name.to_owned()) {
            let reason = format!(
                "the name {name:?} is repeated; names must be unique across counters and sessions"
            );
            return Err(Invalid::new("name", reason).at(setting));
        }
        Ok(())
    }
}

fn entries<T>(sources: &Option<Sources<T>>) -> &[At<T>] {
    sources.as_ref().map_or(&[], |sources| &sources.0)
}

fn log_warnings(path: &Path, warnings: &[String]) {
    for warning in warnings.iter().take(MAX_WARNINGS) {
        tracing::warn!("{}", printable(&format!("{}: {warning}", path.display())));
    }
    if warnings.len() > MAX_WARNINGS {
        tracing::warn!("and {} more warnings", warnings.len() - MAX_WARNINGS);
    }
}

impl Config {
    /// Reads a file and logs its warnings. Without a file, it gives the embedded default.
    pub fn load(path: Option<&Path>) -> Result<Self, String> {
        let Some(path) = path else {
            return Self::parse("");
        };
        let environment = |name: &str| std::env::var(name).ok();
        let mut warnings = Vec::new();
        let mut config = read_text(path)
            .and_then(|text| variables::substitute(&text, &environment, &mut warnings))
            .and_then(|text| Self::parse_and_warn(&text, &mut warnings))
            .map_err(|reason| format!("{}: {reason}", path.display()))?;
        log_warnings(path, &warnings);
        config.resolve_paths(path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }

    /// Reads a text as it is: variables and relative paths stay, and warnings are dropped.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_and_warn(text, &mut Vec::new())
    }

    fn parse_and_warn(text: &str, warnings: &mut Vec<String>) -> Result<Self, String> {
        let mut config: Self = parse_yaml(&quotes::unquote(text, warnings)?)?;
        let names = config.validate_sources()?;
        config.limits.replace_zero_series(warnings);
        warnings.extend(lint::warnings(&config));
        config.add_default_sources(&names)?;
        Ok(config)
    }

    fn validate_sources(&self) -> Result<SourceNames, String> {
        let mut names = SourceNames::default();
        for (index, group) in entries(&self.counters).iter().enumerate() {
            group
                .validate()
                .and_then(|()| names.claim(group.name(), group.name.as_ref()))
                .map_err(|invalid| invalid.within("counters", index, group))?;
        }
        for (index, session) in entries(&self.sessions).iter().enumerate() {
            session
                .validate()
                .and_then(|()| names.claim(session.name(), session.name.as_ref()))
                .map_err(|invalid| invalid.within("sessions", index, session))?;
        }
        Ok(names)
    }

    /// A default gives way to the user's own source of that name, so a release that adds one breaks no file.
    fn add_default_sources(&mut self, taken: &SourceNames) -> Result<(), String> {
        let default: Self = parse_yaml(DEFAULT_SOURCES)?;
        if self.counters.is_none() {
            let mut groups = entries(&default.counters).to_vec();
            groups.retain(|group| !taken.0.contains(group.name()));
            self.counters = Some(Sources(groups));
        }
        if self.sessions.is_none() {
            let mut sessions = entries(&default.sessions).to_vec();
            sessions.retain(|session| !taken.0.contains(session.name()));
            self.sessions = Some(Sources(sessions));
        }
        Ok(())
    }

    /// Makes relative paths start from a folder.
    fn resolve_paths(&mut self, folder: &Path) {
        let mut paths = vec![
            &mut self.kubernetes.log_links,
            &mut self.kubernetes.credentials,
        ];
        paths.extend(&mut self.event_files);
        paths.extend(&mut self.debug_dirs);
        paths.extend(&mut self.debuginfod.cache);
        paths.extend(self.otlp.tls.paths_mut());
        paths.extend(self.otlp.header_files.values_mut());
        paths.extend(self.pyroscope.tls.paths_mut());
        paths.extend(self.pyroscope.header_files.values_mut());
        if let Some(Sources(sessions)) = &mut self.sessions {
            for At { value: session, .. } in sessions {
                paths.extend(session.path.as_mut().map(|path| &mut path.value));
                paths.extend(session.firmware.as_mut().map(|path| &mut path.value));
            }
        }
        for path in paths {
            *path = folder.join(&path);
        }
    }

    /// These settings, for a recording: unless they select some cgroups, all are published.
    #[must_use]
    pub fn for_recording(mut self) -> Self {
        let everything = || OneOrMany("/**".parse().into_iter().collect());
        self.cgroups.include.get_or_insert_with(everything);
        self.limits.new_series_per_hour = usize::MAX;
        self
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        entries(&self.counters).iter().map(|group| &group.value)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        entries(&self.sessions).iter().map(|session| &session.value)
    }
}

#[cfg(test)]
mod tests;
