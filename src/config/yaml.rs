//! Reads a YAML file into settings.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::hints::hint;
use super::key_path::key_path_at;

const MAX_BYTES: u64 = 1 << 20;

const WHOLE_NUMBER: &str = "expected a whole number in range";
/// Phrases of the parser's errors, and what is said instead.
const PLAIN_WORDS: [(&str, &str); 6] = [
    ("invalid u16", WHOLE_NUMBER),
    ("invalid u32", WHOLE_NUMBER),
    ("invalid u64", WHOLE_NUMBER),
    ("invalid usize", WHOLE_NUMBER),
    ("expected mapping start", "expected keys with values"),
    ("expected string scalar", "expected a single value"),
];

/// Reads a settings file of at most 1 MiB.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let len = File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if len as u64 > MAX_BYTES {
        return Err("the file is larger than the limit of 1 MiB".into());
    }
    String::from_utf8(bytes).map_err(|error| format!("the file must be saved as UTF-8: {error}"))
}

/// Whether a line is more than space and a comment.
pub(super) fn has_content(line: &str) -> bool {
    let line = line.trim();
    !line.is_empty() && !line.starts_with('#')
}

fn is_document_marker(line: &str) -> bool {
    let after_marker = line.strip_prefix("---").or(line.strip_prefix("..."));
    after_marker.is_some_and(|rest| !has_content(rest))
}

/// Blanks the `---` lines before and after the content, which would begin empty documents.
fn without_empty_documents(text: &str) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let is_content = |line: &&str| has_content(line) && !is_document_marker(line);
    let first = lines.iter().position(is_content).unwrap_or(lines.len());
    let last = lines.iter().rposition(is_content).unwrap_or(0);
    let mut kept = String::new();
    for (index, line) in lines.iter().enumerate() {
        if (first..=last).contains(&index) || !is_document_marker(line) {
            kept.push_str(line);
        } else {
            kept.push('\n');
        }
    }
    kept
}

fn explain(error: &serde_saphyr::Error, text: &str) -> String {
    let mut reason = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    for (jargon, plain) in PLAIN_WORDS {
        reason = reason.replace(jargon, plain);
    }
    let line = error.location().map_or(0, |location| location.line());
    let hint = hint(text, line as usize);
    if let Some(span) = error.location().map(|location| location.span()) {
        let start = span.offset() as usize;
        let key = key_path_at(text, start..start + span.len() as usize);
        if !key.is_empty() {
            reason = format!("{key}: {reason}");
        }
    }
    match hint {
        Some(hint) => format!("{hint} ({reason})"),
        None => reason,
    }
}

/// An error names the key and its line. It never quotes the file, whose other lines may hold secrets.
pub fn parse_yaml<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    let text = without_empty_documents(text.trim_start_matches('\u{feff}'));
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let parsed = serde_saphyr::with_deserializer_from_str_with_options(&text, options, |yaml| {
        Option::<T>::deserialize(yaml)
    });
    match parsed {
        Ok(settings) => Ok(settings.unwrap_or_default()),
        Err(error) => Err(explain(&error, &text)),
    }
}
