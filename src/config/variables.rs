//! `${NAME}` in the values of a YAML file. A variable becomes part of one value, and can never add a key.

use super::scalars::{self, Role, Scalar, Style};

const MAX_EXPANDED_BYTES: usize = 4 << 20;

/// The characters that end a plain value inside `{...}` or `[...]`, each with a private-use character that does not.
const FLOW_MASKS: [(char, char); 5] = [
    ('{', '\u{f8f0}'),
    ('}', '\u{f8f1}'),
    ('[', '\u{f8f2}'),
    (']', '\u{f8f3}'),
    (',', '\u{f8f4}'),
];

/// Gives the value of an environment variable.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_name_character)
}

/// What stands between `${` and `}`.
struct Reference<'a> {
    name: &'a str,
    default: Option<&'a str>,
}

impl<'a> Reference<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (name, default) = match text.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (text, None),
        };
        let name = name.strip_prefix("env:").unwrap_or(name);
        is_name(name).then_some(Self { name, default })
    }

    fn value(&self, lookup: Lookup) -> Result<String, String> {
        match (lookup(self.name), self.default) {
            (Some(value), _) if !value.is_empty() => Ok(value),
            (_, Some(default)) => Ok(default.to_owned()),
            (Some(empty), None) => Ok(empty),
            (None, None) => Err(format!("the variable {} is not set", self.name)),
        }
    }
}

/// Hides the braces of each `${...}` from the parser, so that `{endpoint: ${URL}}` is valid YAML.
fn mask_references(text: &str) -> String {
    let mask = |character| {
        let pair = FLOW_MASKS.iter().find(|(plain, _)| *plain == character);
        pair.map_or(character, |(_, mask)| *mask)
    };
    let mut masked = String::new();
    let mut rest = text;
    while let Some(dollar) = rest.find("${") {
        let (before, from_brace) = rest.split_at(dollar + 1);
        masked.push_str(before);
        rest = from_brace;
        if let Some(end) = rest.find(['}', '$', '"', '\'', '\n'])
            && rest[end..].starts_with('}')
            && Reference::parse(&rest[1..end]).is_some()
        {
            masked.extend(rest[..=end].chars().map(mask));
            rest = &rest[end + 1..];
        }
    }
    masked + rest
}

fn unmask(text: &str) -> String {
    let unmask = |character| {
        let pair = FLOW_MASKS.iter().find(|(_, mask)| *mask == character);
        pair.map_or(character, |(plain, _)| *plain)
    };
    text.chars().map(unmask).collect()
}

/// `${NAME:-text}` has a default, and `$${` is a plain `${`. Stops early once the result is too large.
fn expand(text: &str, lookup: Lookup) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while expanded.len() <= MAX_EXPANDED_BYTES
        && let Some((before, after)) = rest.split_once("${")
    {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or("a ${ is never closed")?;
        let reference = Reference::parse(inside)
            .ok_or("a variable is ${NAME} or ${NAME:-default}, and $${ is a plain ${")?;
        expanded.push_str(&reference.value(lookup)?);
        rest = after;
    }
    Ok(expanded + rest)
}

/// The name in a value that is just `$NAME`, as in a shell, or `$(NAME)`, as in a pod's spec.
fn name_without_braces(value: &str) -> Option<&str> {
    let after_dollar = value.strip_prefix('$')?;
    let name = match after_dollar.strip_prefix('(') {
        Some(inside) => inside.strip_suffix(')')?,
        None => after_dollar,
    };
    is_name(name).then_some(name)
}

/// Whether a value has what looks like `$NAME`. The `$` of `Outer$Inner` or `$LT$` does not.
fn has_name_without_braces(value: &str) -> bool {
    value.match_indices('$').any(|(dollar, _)| {
        let starts_word = !value[..dollar].ends_with(|c| is_name_character(c) || c == '$');
        let after = value[dollar + 1..].trim_start_matches('(');
        let end = after.find(|c| !is_name_character(c));
        let (name, rest) = after.split_at(end.unwrap_or(after.len()));
        starts_word
            && name.starts_with(|c: char| c.is_ascii_uppercase())
            && !name.contains(|c: char| c.is_ascii_lowercase())
            && !rest.starts_with('$')
    })
}

/// The value of a scalar with its variables filled in, or `None` if it has none.
fn fill(
    scalar: &Scalar,
    lookup: Lookup,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, String> {
    let value = unmask(&scalar.value);
    let has_reference = value.contains("${");
    if scalar.style == Style::Block && has_reference {
        return Err("a variable cannot stand in a block of text".into());
    }
    if scalar.style != Style::Block
        && scalar.role != Role::Key
        && let Some(filled) = name_without_braces(&value).and_then(lookup)
    {
        return Ok(Some(filled));
    }
    if has_name_without_braces(&value) {
        // The value may be a secret, so it is not quoted.
        warnings.push(format!(
            "the $ at line {} is taken literally; write ${{NAME}} for a variable",
            scalar.line
        ));
    }
    if has_reference {
        expand(&value, lookup).map(Some)
    } else {
        Ok(None)
    }
}

/// A value goes in quotes, unless it had none and is empty or a number.
fn to_yaml(value: String, style: Style) -> String {
    // YAML reads `010` as a fraction.
    let is_number = value.parse::<u64>().is_ok() && !value.starts_with('0');
    match style {
        Style::Plain if value.is_empty() => "~".to_owned(),
        Style::Plain if is_number => value,
        _ => serde_json::Value::from(value).to_string(),
    }
}

/// The text with each value that has a variable written anew.
pub fn substitute(
    text: &str,
    lookup: Lookup,
    warnings: &mut Vec<String>,
) -> Result<String, String> {
    if !text.contains('$') {
        return Ok(text.to_owned());
    }
    let mut expanded_bytes = 0;
    let substituted = scalars::rewrite(&mask_references(text), |scalar| {
        let at_line = |reason: String| format!("{reason} at line {}", scalar.line);
        let Some(value) = fill(scalar, lookup, warnings).map_err(at_line)? else {
            return Ok(None);
        };
        expanded_bytes += value.len();
        if expanded_bytes > MAX_EXPANDED_BYTES {
            return Err(at_line(
                "the variables make the file larger than 4 MiB".into(),
            ));
        }
        Ok(Some(to_yaml(value, scalar.style)))
    })?;
    Ok(unmask(&substituted))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::{parse_yaml, quotes};

    /// Reads a text in which the variable `V` has this value.
    fn read(text: &str, value: &str) -> Result<serde_json::Value, String> {
        let lookup = |name: &str| (name == "V").then(|| value.to_owned());
        let text = substitute(text, &lookup, &mut Vec::new())?;
        parse_yaml(&quotes::unquote(&text, &mut Vec::new())?)
    }

    #[test]
    fn variables_fill_plain_and_quoted_values_but_not_comments() {
        let text = "\u{feff}é: ${V} # ${UNSET}\r\nb: \"x ${V}\"  # c\r\nc: ['${W:-d}', '$${V}']\n";
        assert_eq!(
            read(text, "7"),
            Ok(json!({"é": 7, "b": "x 7", "c": ["d", "${V}"]}))
        );
        assert_eq!(
            read("\na: ${W}", ""),
            Err("the variable W is not set at line 2".into())
        );
    }

    #[test]
    fn a_variable_needs_no_quotes_inside_braces_or_brackets() {
        assert_eq!(
            read("{a: ${V}, b: [x${V}, ${W:-[::]:1,2}], c: '$${'}", "v"),
            Ok(json!({"a": "v", "b": ["xv", "[::]:1,2"], "c": "${"}))
        );
    }

    #[test]
    fn any_value_of_a_variable_stays_one_value() {
        let pieces = &[
            "\n", "k: ", "\"", "'", "\\", "${V}", "#", "[", "}", ",", "- ", " ", "é",
        ];
        for value in crate::syntax::jumbles(pieces).take(500) {
            for text in ["a: x${V}\nb: 1", "{a: x${V}, b: 1}"] {
                let expected = json!({"a": format!("x{value}"), "b": 1});
                assert_eq!(read(text, &value), Ok(expected));
            }
        }
    }

    #[test]
    fn variables_cannot_make_a_huge_file() {
        let text = format!("a: {}", "${V}".repeat(100_000));
        let error = read(&text, &"x".repeat(100_000)).unwrap_err();
        assert!(error.contains("4 MiB"), "{error}");
    }
}
