//! Finds the scalars of a YAML text, and writes some of them anew. Every line keeps its number.

use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Key,
    Value { key: String },
    ListItem,
    Document,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Plain,
    Quoted,
    /// After `|` or `>`.
    Block,
}

pub struct Scalar {
    /// Without quotes and escapes.
    pub value: String,
    pub style: Style,
    pub role: Role,
    /// Whether a tag, such as `!!str`, gives it a type.
    pub tagged: bool,
    pub line: usize,
}

/// A list or mapping that has begun and not ended.
enum Collection {
    List,
    MappingAtKey,
    MappingAtValue { key: String },
}

/// The role of the next node, whose text is `text` if it is a scalar.
fn next_role(open: &mut [Collection], text: &str) -> Role {
    let Some(innermost) = open.last_mut() else {
        return Role::Document;
    };
    match innermost {
        Collection::List => Role::ListItem,
        Collection::MappingAtKey => {
            *innermost = Collection::MappingAtValue { key: text.into() };
            Role::Key
        }
        Collection::MappingAtValue { key } => {
            let key = std::mem::take(key);
            *innermost = Collection::MappingAtKey;
            Role::Value { key }
        }
    }
}

/// The scalars before the first syntax error, with their places in the text.
fn scalars(text: &str) -> Vec<(Scalar, Range<usize>)> {
    let mut open = Vec::new();
    let mut found = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        match event {
            Event::Scalar {
                value, style, tag, ..
            } => {
                let scalar = Scalar {
                    role: next_role(&mut open, &value),
                    value: value.into_owned(),
                    style: match style {
                        ScalarStyle::Plain { .. } => Style::Plain,
                        ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. } => Style::Block,
                        _ => Style::Quoted,
                    },
                    tagged: tag.is_some(),
                    line: span.start.line(),
                };
                if let Some(range) = span.byte_range() {
                    found.push((scalar, range));
                }
            }
            Event::Alias { .. } => {
                next_role(&mut open, "");
            }
            Event::SequenceStart { .. } => {
                next_role(&mut open, "");
                open.push(Collection::List);
            }
            Event::MappingStart { .. } => {
                next_role(&mut open, "");
                open.push(Collection::MappingAtKey);
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                open.pop();
            }
            _ => {}
        }
    }
    found
}

/// Replaces each scalar for which `respell` gives new YAML. A syntax error is left for the parser to explain.
pub fn rewrite(
    text: &str,
    mut respell: impl FnMut(&Scalar) -> Result<Option<String>, String>,
) -> Result<String, String> {
    let text = text.trim_start_matches('\u{feff}');
    let mut rewritten = String::new();
    let mut copied = 0;
    for (scalar, range) in scalars(text) {
        let Some(new) = respell(&scalar)? else {
            continue;
        };
        let (Some(before), Some(old)) = (text.get(copied..range.start), text.get(range.clone()))
        else {
            continue;
        };
        rewritten.push_str(before);
        // JSON needs no space between a key's colon and a quote, but YAML needs one before a plain value.
        if before.ends_with(':') {
            rewritten.push(' ');
        }
        rewritten.push_str(&new);
        rewritten.push_str(&"\n".repeat(old.matches('\n').count()));
        copied = range.end;
    }
    rewritten.push_str(&text[copied..]);
    Ok(rewritten)
}
