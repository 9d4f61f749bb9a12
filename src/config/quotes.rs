//! Makes quotes insignificant: `"99"` is a number, `"true"` a boolean, and `""` no value. Templates quote everything.

use super::scalars::{self, Role, Scalar, Style};

const NULL: &str = "~";
/// The sections of the web config that protect the agent. An empty text there is an error, and does not turn them off.
const PROTECTIONS: [&str; 2] = ["tls_server_config", "basic_auth_users"];
/// Ansible writes them with a capital.
const BOOLEANS: [&str; 4] = ["true", "false", "True", "False"];
const CURLY_QUOTES: [char; 5] = ['“', '”', '„', '‘', '’'];

/// A value from a Kubernetes Secret or from a file often ends in a newline.
fn without_newline(value: &str) -> &str {
    value.trim_end_matches(['\r', '\n'])
}

fn is_empty(scalar: &Scalar) -> bool {
    match scalar.style {
        Style::Plain => ["", NULL, "null"].contains(&scalar.value.as_str()),
        Style::Quoted => without_newline(&scalar.value).is_empty(),
        Style::Block => false,
    }
}

/// Whether a text is a boolean, or a whole number that reads back as the same text.
fn is_number_or_boolean(text: &str) -> bool {
    let is_number = text
        .parse::<u64>()
        .is_ok_and(|number| number.to_string() == text);
    is_number || BOOLEANS.contains(&text)
}

fn respell(scalar: &Scalar, warnings: &mut Vec<String>) -> Option<String> {
    let line = scalar.line;
    if scalar.tagged || matches!(scalar.role, Role::Key | Role::Document) {
        return None;
    }
    if scalar.role == Role::ListItem && is_empty(scalar) {
        warnings.push(format!("the empty item at line {line} is left out"));
    }
    if scalar.style == Style::Plain && scalar.value.starts_with(CURLY_QUOTES) {
        warnings.push(format!(
            "the curly quotes at line {line} are part of the value; use straight ones"
        ));
    }
    if scalar.value.starts_with("~/") {
        warnings.push(format!(
            "the ~ at line {line} is not the home folder; write ${{HOME}}"
        ));
    }
    if scalar.style != Style::Quoted {
        return None;
    }
    let value = without_newline(&scalar.value);
    if is_number_or_boolean(value) {
        return Some(value.to_owned());
    }
    if !is_empty(scalar) {
        return None;
    }
    if let Role::Value { key } = &scalar.role {
        // A session's `path` has no default to fall back on.
        if key == "path" {
            warnings.push(format!(
                "the empty path at line {line} means the folder of this file"
            ));
            return None;
        }
        if PROTECTIONS.contains(&key.as_str()) {
            return None;
        }
    }
    Some(NULL.to_owned())
}

pub fn unquote(text: &str, warnings: &mut Vec<String>) -> Result<String, String> {
    scalars::rewrite(text, |scalar| Ok(respell(scalar, warnings)))
}
