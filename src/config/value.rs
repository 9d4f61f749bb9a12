//! The types of single settings: durations, sizes, names and addresses.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Deserialize, Deserializer, Visitor};

use crate::syntax::{CpuList, EventSpec, Formula, NameGlob, PathGlob, Syscall};

struct TextVisitor<T>(PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

pub(super) fn from_text<'de, T: FromStr<Err: fmt::Display>, D: Deserializer<'de>>(
    yaml: D,
) -> Result<T, D::Error> {
    yaml.deserialize_string(TextVisitor(PhantomData))
}

/// A key whose lines are all commented out has no value, which is the same as leaving it out.
pub(super) fn section<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    yaml: D,
) -> Result<T, D::Error> {
    Option::deserialize(yaml).map(Option::unwrap_or_default)
}

/// Makes settings of types that parse from text.
macro_rules! text_settings {
    ($($type:ty: $schema:tt),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
                $crate::config::value::from_text(yaml)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}
pub(super) use text_settings;

/// Declares a setting that is one of some words, in any letter case.
macro_rules! choice {
    ($(#[$meta:meta])* $type:ident { $($(#[$own:meta])* $variant:ident = $word:literal),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type { $($(#[$own])* $variant),* }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|choice| choice.word().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| format!("{text:?} is not one of {}", [$($word),*].join(", ")))
            }
        }

        $crate::config::value::text_settings!($type: {"enum": [$($word),*]});
    };
}
pub(super) use choice;

text_settings! {
    Span: {"type": "string", "examples": ["500ms", "10s", "2m"]},
    Bytes: {"type": ["string", "integer"], "examples": ["24MiB"]},
    Name: {"type": "string", "maxLength": 64},
    Listen: {"type": ["string", "integer"], "examples": ["127.0.0.1:10164", ":9999"]},
    CpuList: {"type": ["string", "integer"], "examples": ["0-3,8"]},
    EventSpec: {"type": "string"},
    Formula: {"type": "string"},
    NameGlob: {"type": "string"},
    PathGlob: {"type": "string"},
    Syscall: {"type": "string"},
    Share: {"type": ["string", "number"], "examples": ["25%", 0.25]},
}

/// A share of one core, above zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share(pub f64);

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, whole) = text
            .trim()
            .strip_suffix('%')
            .map_or((text, 1.0), |number| (number, 100.0));
        let share = number
            .trim()
            .parse()
            .ok()
            .map(|number: f64| number / whole)
            .filter(|share| *share > 0.0 && *share <= 1.0);
        share.map(Self).ok_or_else(|| {
            format!("{text:?} must be a share above zero and up to 100%, such as 25% or 0.25")
        })
    }
}

/// A duration from 1 ms to a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(366 * 86_400);
        // A capital M is a month to the parser, and likely a minute to whoever typed it.
        let span = humantime::parse_duration(&text.trim().to_ascii_lowercase())
            .ok()
            .filter(|span| allowed.contains(span));
        span.map(Self).ok_or_else(|| {
            format!(
                "{text:?} must be a duration above zero (1ms to a year) with a unit, such as 5s"
            )
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.parse::<bytesize::ByteSize>();
        size.map(|size| Self(size.0))
            .map_err(|_| format!("{text:?} must be a size, such as 24MiB"))
    }
}

/// The name of a group, a session or a derived metric. It appears in labels and in URLs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text
            .chars()
            .all(|c| c.is_alphanumeric() || "_-. ".contains(c));
        if plain && (1..=64).contains(&text.len()) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "{text:?} must be 1 to 64 letters, digits, spaces, _, - or ."
        ))
    }
}

/// `host:port`, where no host is every interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    pub host: String,
    pub port: u16,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 10164,
        }
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let host = host
                .strip_prefix('[')
                .and_then(|host| host.strip_suffix(']'))
                .unwrap_or(host);
            let named = host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
            (named || host.parse::<std::net::Ipv6Addr>().is_ok()).then_some(Self {
                host: host.into(),
                port: port.parse().ok()?,
            })
        });
        parsed
            .ok_or_else(|| format!("{text:?} must be host:port or :port, such as 127.0.0.1:10164"))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// A setting with the line that it stands on. Moving it does not change it.
#[derive(Clone, Debug)]
pub struct At<T> {
    pub value: T,
    pub line: u64,
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for At<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        serde_saphyr::Spanned::deserialize(yaml).map(|spanned| Self {
            line: spanned.referenced.line(),
            value: spanned.value,
        })
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

/// A list, whose brackets may be left out around a single item.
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

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value or a list of values")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(serde_json::Value::from(text))
            .map(|item| Self(vec![item]))
            .map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Self)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(Self::default())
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
