//! Lists of values. `[a, b]`, `a,b` and a lone `a` are all lists.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, Visitor};

use super::{At, Process};
use crate::syntax::{CpuList, EventSpec, NameGlob, PathGlob, Syscall};

/// A type of which one text can hold several. By default they are words, which hold no comma or space.
pub trait ListItem: FromStr<Err: fmt::Display> {
    /// Whether an item of a YAML list is split too. It is not if a comma can be part of a value.
    const SPLIT_IN_BRACKETS: bool = true;

    fn split(text: &str) -> Vec<&str> {
        text.split(|c: char| c == ',' || c.is_whitespace())
            .collect()
    }

    fn set_line(&mut self, _line: u64) {}
}

/// Splits at the commas outside brackets, so that `pair<int, long>` stays whole.
pub fn split_names(text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    let mut start = 0;
    let mut depth = 0_usize;
    for (index, character) in text.char_indices() {
        match character {
            '(' | '[' | '{' | '<' => depth += 1,
            // The pattern begins inside brackets, so no comma is known to be outside them.
            ')' | ']' | '}' | '>' if depth == 0 => return vec![text],
            ')' | ']' | '}' | '>' => depth -= 1,
            ',' if depth == 0 => {
                names.push(&text[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    names.push(&text[start..]);
    names
}

impl ListItem for String {}

impl ListItem for Syscall {}

impl ListItem for CpuList {
    /// A CPU list reads its own commas.
    fn split(text: &str) -> Vec<&str> {
        vec![text]
    }
}

impl ListItem for NameGlob {
    const SPLIT_IN_BRACKETS: bool = false;

    fn split(text: &str) -> Vec<&str> {
        split_names(text)
    }
}

impl ListItem for Process {
    const SPLIT_IN_BRACKETS: bool = false;

    fn split(text: &str) -> Vec<&str> {
        split_names(text)
    }
}

impl ListItem for PathBuf {
    const SPLIT_IN_BRACKETS: bool = false;

    fn split(text: &str) -> Vec<&str> {
        text.split(',').collect()
    }
}

impl ListItem for PathGlob {
    /// Splits at a comma or space, outside `{a,b}` and `[ab]`, that another glob or the end follows.
    fn split(text: &str) -> Vec<&str> {
        let mut globs = Vec::new();
        let mut start = 0;
        let mut depth = 0_usize;
        for (index, character) in text.char_indices() {
            match character {
                '{' | '[' => depth += 1,
                '}' | ']' => depth = depth.saturating_sub(1),
                ',' | ' ' | '\n' if depth == 0 => {
                    let rest = &text[index + 1..];
                    if rest.is_empty() || rest.starts_with('/') || rest.starts_with("**") {
                        globs.push(text[start..index].trim_end_matches([',', ' ', '\n']));
                        start = index + 1;
                    }
                }
                _ => {}
            }
        }
        globs.push(&text[start..]);
        globs
    }
}

impl ListItem for At<EventSpec> {
    /// Splits at the commas outside the slashes of `cpu/event=1,name=x/`, as `perf stat -e` does.
    fn split(text: &str) -> Vec<&str> {
        let mut in_terms = false;
        text.split(|character| {
            if character == '/' {
                in_terms = !in_terms;
            }
            character == ',' && !in_terms
        })
        .collect()
    }

    fn set_line(&mut self, line: u64) {
        self.line = line;
    }
}

/// A pattern for names that are lower-case words, as namespaces and architectures are.
struct WordGlob(NameGlob);

impl FromStr for WordGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_lowercase().parse().map(Self)
    }
}

impl ListItem for WordGlob {}

/// For `deserialize_with`: a list of patterns for lower-case words.
pub fn word_globs<'de, D: Deserializer<'de>>(yaml: D) -> Result<OneOrMany<NameGlob>, D::Error> {
    let words = OneOrMany::<WordGlob>::deserialize(yaml)?;
    Ok(OneOrMany(words.0.into_iter().map(|word| word.0).collect()))
}

/// For `deserialize_with`: a list of files or folders.
pub fn paths<'de, D: Deserializer<'de>>(yaml: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(OneOrMany::deserialize(yaml)?.0)
}

fn parse_items<T: ListItem>(text: &str) -> Result<Vec<T>, T::Err> {
    let parts = T::split(text).into_iter().map(str::trim);
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    if parts.is_empty() {
        return Ok(vec![text.parse()?]);
    }
    parts.into_iter().map(str::parse).collect()
}

/// Where a list has one of its texts.
#[derive(Clone, Copy)]
enum Place {
    WholeList,
    Item { line: u64 },
}

fn parse_text<T: ListItem>(text: &str, place: Place) -> Result<Vec<T>, T::Err> {
    let Place::Item { line } = place else {
        return parse_items(text);
    };
    let mut values = if T::SPLIT_IN_BRACKETS {
        parse_items(text)?
    } else {
        vec![text.parse::<T>()?]
    };
    for value in &mut values {
        value.set_line(line);
    }
    Ok(values)
}

/// A list, whose brackets may be left out.
#[derive(Clone, Debug, PartialEq)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for OneOrMany<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

/// It is not generic, since the YAML parser is compiled anew for each type that it is asked for.
type TakeText<'a> = &'a mut dyn FnMut(&str, Place) -> Result<(), String>;

/// An error that it gives has the item's number and line.
struct ItemSeed<'a>(TakeText<'a>);

impl<'de> DeserializeSeed<'de> for ItemSeed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        let At { value, line } = At::<Option<String>>::deserialize(yaml)?;
        match value {
            Some(text) => self.0(&text, Place::Item { line }).map_err(de::Error::custom),
            None => Ok(()),
        }
    }
}

struct ListVisitor<'a>(TakeText<'a>);

impl<'de> Visitor<'de> for ListVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value or a list of values")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, boolean: bool) -> Result<(), E> {
        self.visit_str(&boolean.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    /// The text cannot be had back: `1.10` and `1.1` are one number.
    fn visit_f64<E: de::Error>(self, _: f64) -> Result<(), E> {
        Err(E::custom("the value reads as a fraction, so quote it"))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.0(text, Place::WholeList).map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(ItemSeed(self.0))?.is_some() {}
        Ok(())
    }
}

impl<'de, T: ListItem> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let mut values = Vec::new();
        yaml.deserialize_any(ListVisitor(&mut |text, place| {
            values.extend(parse_text::<T>(text, place).map_err(|error| error.to_string())?);
            Ok(())
        }))?;
        Ok(Self(values))
    }
}

impl<T: JsonSchema> JsonSchema for OneOrMany<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMany{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({"anyOf": [item, {"type": "array", "items": item}]})
    }
}
