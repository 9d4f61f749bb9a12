//! Warnings about settings that are valid, but unlikely to do what was meant.

use super::list::split_names;
use super::{Cgroups, Config, Limits, Process, Scope, Session, When};
use crate::syntax::NameGlob;

/// A smaller `symbol_memory` holds no table, so it most likely lacks its unit.
const LEAST_USEFUL_SYMBOL_MEMORY: u64 = 4096;

#[derive(Default)]
struct Linter {
    warnings: Vec<String>,
}

impl Linter {
    fn warn(&mut self, key: &str, problem: impl std::fmt::Display) {
        self.warnings.push(format!("{key}: {problem}"));
    }

    fn zero(&mut self, key: &str, effect: &str) {
        self.warn(key, format!("0 does not lift the limit; {effect}"));
    }

    fn limits(&mut self, limits: &Limits) {
        if limits.cgroups == 0 {
            self.zero("limits.cgroups", "no cgroup is published");
        }
        if limits.new_series_per_hour == 0 {
            self.zero("limits.new_series_per_hour", "new functions get no series");
        }
        let bytes = limits.symbol_memory.0;
        if bytes < LEAST_USEFUL_SYMBOL_MEMORY {
            let problem = format!("{bytes} bytes hold no symbols; give a size such as 24MiB");
            self.warn("limits.symbol_memory", problem);
        }
    }

    fn namespaces(&mut self, key: &str, patterns: &[NameGlob]) {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-*?".contains(c);
        for pattern in patterns.iter().map(NameGlob::as_str) {
            if pattern.starts_with('-') || !pattern.chars().all(is_allowed) {
                let problem =
                    format!("{pattern:?} can match no namespace; the wildcards are * and ?");
                self.warn(key, problem);
            }
        }
    }

    fn cgroups(&mut self, cgroups: &Cgroups) {
        self.namespaces("cgroups.namespaces", &cgroups.namespaces);
        self.namespaces("cgroups.exclude_namespaces", &cgroups.exclude_namespaces);
        if cgroups.include.is_some() {
            return;
        }
        // By default no slice is selected, but only what is in it.
        for glob in cgroups.exclude.iter() {
            let path = glob.as_str();
            if path.ends_with(".slice") && glob.descendants().is_none() {
                let problem = format!("{path:?} leaves the cgroups in it; write \"{path}/\"");
                self.warn("cgroups.exclude", problem);
            }
        }
    }

    fn name_with_comma(&mut self, key: &str, pattern: &NameGlob) {
        let pattern = pattern.as_str();
        if split_names(pattern).len() > 1 {
            let problem = format!(
                "{pattern:?} is one pattern; make an item of each name, or write ? for the comma"
            );
            self.warn(key, problem);
        }
    }

    /// The keys that groups and sessions share.
    fn source(&mut self, source: &str, scope: &Scope, when: &When) {
        for process in &scope.processes {
            if let Process::Name(pattern) = process {
                self.name_with_comma(&format!("{source}.processes"), pattern);
            }
        }
        for pattern in when.cpu_model.iter() {
            self.name_with_comma(&format!("{source}.when.cpu_model"), pattern);
        }
        for pattern in when.unknown_architectures() {
            let problem = format!("{:?} is neither x86_64 nor aarch64", pattern.as_str());
            self.warn(&format!("{source}.when.arch"), problem);
        }
    }

    fn session(&mut self, source: &str, session: &Session) {
        self.source(source, &session.scope(), &session.when);
        for pattern in session.watch.iter() {
            self.name_with_comma(&format!("{source}.watch"), pattern);
        }
        if session.top() == 0 && session.watch.is_empty() {
            self.zero(&format!("{source}.top"), "no function is published");
        }
        if session.busiest == Some(0) {
            self.zero(&format!("{source}.busiest"), "only the node is published");
        }
    }
}

pub fn warnings(config: &Config) -> Vec<String> {
    let mut linter = Linter::default();
    linter.limits(&config.limits);
    linter.cgroups(&config.cgroups);
    for (index, group) in config.groups().enumerate() {
        linter.source(&format!("counters[{index}]"), &group.scope(), &group.when);
    }
    for (index, session) in config.sessions().enumerate() {
        linter.session(&format!("sessions[{index}]"), session);
    }
    linter.warnings
}
