//! The error for a key of a group or session that parses, but breaks a rule.

use super::At;

pub struct Invalid {
    key: &'static str,
    line: Option<u64>,
    reason: String,
}

impl Invalid {
    pub fn new(key: &'static str, reason: impl Into<String>) -> Self {
        Self {
            key,
            line: None,
            reason: reason.into(),
        }
    }

    /// Points at the line of a setting, if it is in the file.
    pub fn at<T>(self, setting: Option<&At<T>>) -> Self {
        self.at_line(setting.and_then(At::known_line))
    }

    pub fn at_line(self, line: Option<u64>) -> Self {
        Self { line, ..self }
    }

    /// The whole message, for an entry of the list `counters` or `sessions`.
    pub fn within<T>(self, list: &str, index: usize, entry: &At<T>) -> String {
        let Self { key, line, reason } = self;
        let line = line.unwrap_or(entry.line);
        format!("{list}[{index}].{key}: {reason} at line {line}")
    }
}
