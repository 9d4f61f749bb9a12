//! `${NAME}` in the values of a YAML file. A variable becomes part of one value, and can never add a key or an item.

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

const MAX_EXPANDED: usize = 4 << 20;

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// `${NAME:-text}` has a default, and `$${` is a plain `${`.
fn expand(mut rest: &str, lookup: Lookup) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${").filter(|_| out.len() <= MAX_EXPANDED) {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').ok_or("a ${ is never closed")?;
        let (name, default) = inside
            .split_once(":-")
            .map_or((inside, None), |(name, default)| (name, Some(default)));
        let name = name.strip_prefix("env:").unwrap_or(name);
        if name.is_empty()
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err("a variable is ${NAME} or ${NAME:-default}, and $${ is a plain ${".into());
        }
        let value = lookup(name)
            .filter(|value| !value.is_empty() || default.is_none())
            .or(default.map(str::to_owned));
        out.extend([
            before,
            &value.ok_or_else(|| format!("the variable {name} is not set"))?,
        ]);
        rest = after;
    }
    Ok(out + rest)
}

/// The text with each value that has a variable written anew. What is not YAML is left for the parser to explain.
pub fn substitute(text: &str, lookup: Lookup) -> Result<String, String> {
    let text = text.trim_start_matches('\u{feff}');
    let (mut out, mut done) = (String::new(), 0);
    for (event, span) in text
        .contains("${")
        .then(|| Parser::new_from_str(text))
        .into_iter()
        .flatten()
        .map_while(Result::ok)
    {
        let (Event::Scalar { value, style, .. }, Some(range)) = (event, span.byte_range()) else {
            continue;
        };
        let Some((before, old)) = text
            .get(done..range.start)
            .zip(text.get(range.clone()))
            .filter(|_| value.contains("${"))
        else {
            continue;
        };
        let line = span.start.line();
        if matches!(
            style,
            ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. }
        ) {
            return Err(format!(
                "a variable cannot stand in a block of text at line {line}"
            ));
        }
        let value = expand(&value, lookup).map_err(|reason| format!("{reason} at line {line}"))?;
        // A number or a boolean stays one, and an empty value leaves the default.
        let bare = matches!(style, ScalarStyle::Plain { .. })
            && (value.is_empty() || value.parse::<u64>().is_ok() || value.parse::<bool>().is_ok());
        out.extend([
            before,
            &if bare {
                value
            } else {
                serde_json::Value::from(value).to_string()
            },
            &"\n".repeat(old.matches('\n').count()),
        ]);
        done = range.end;
        if out.len() > MAX_EXPANDED {
            return Err(format!(
                "the variables make the file larger than 4 MiB at line {line}"
            ));
        }
    }
    Ok(out + &text[done..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, value: &str) -> Result<serde_json::Value, String> {
        crate::config::parse_yaml(&substitute(text, &|name| {
            (name == "V").then(|| value.to_owned())
        })?)
    }

    #[test]
    fn variables_fill_plain_and_quoted_values_but_not_comments() {
        let text = "\u{feff}é: ${V} # ${UNSET}\r\nb: \"x ${V}\"  # c\r\nc: ['${W:-d}', '$${V}']\n";
        assert_eq!(
            read(text, "7"),
            Ok(serde_json::json!({"é": 7, "b": "x 7", "c": ["d", "${V}"]}))
        );
        assert_eq!(
            read("\na: ${W}", ""),
            Err("the variable W is not set at line 2".into())
        );
    }

    #[test]
    fn any_value_of_a_variable_stays_one_value() {
        for value in crate::syntax::jumbles(&[
            "\n", "k: ", "\"", "'", "\\", "${V}", "#", "[", "- ", " ", "é",
        ])
        .take(500)
        {
            assert_eq!(
                read("a: x${V}\nb: 1", &value),
                Ok(serde_json::json!({"a": format!("x{value}"), "b": 1}))
            );
        }
    }
}
