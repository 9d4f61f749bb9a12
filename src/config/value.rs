//! The types of single settings: durations, sizes, names and addresses.

use std::borrow::Cow;
use std::fmt;
use std::net::Ipv6Addr;
use std::ops::{Deref, RangeInclusive};
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};

use super::read::text_settings;
use crate::syntax::{CpuList, EventSpec, Formula, NameGlob, PathGlob, Syscall};

const SPANS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(366 * 24);
const MAX_NAME_LEN: usize = 64;
const DEFAULT_PORT: u16 = 10164;

text_settings! {
    Span: {"type": "string", "examples": ["500ms", "10s", "2m"]},
    Bytes: {"type": ["string", "integer"], "examples": ["24MiB"]},
    Name: {"type": "string", "maxLength": MAX_NAME_LEN},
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
        let share = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
            None => text.trim().parse(),
        };
        match share {
            Ok(share) if share > 0.0 && share <= 1.0 => Ok(Self(share)),
            _ => Err(format!(
                "{text:?} must be a share above zero and up to 100%, such as 25% or 0.25"
            )),
        }
    }
}

/// A duration from 1 ms to a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A capital M is a month to the parser, and likely a minute to whoever typed it.
        match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
            Ok(duration) if SPANS.contains(&duration) => Ok(Self(duration)),
            _ => Err(format!(
                "{text:?} must be a duration above zero (1ms to a year) with a unit, such as 5s"
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.0)),
            Err(_) => Err(format!("{text:?} must be a size, such as 24MiB")),
        }
    }
}

/// The name of a group, a session or a derived metric. It appears in labels and in URLs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub String);

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_alphanumeric() || "_-. ".contains(c);
        if text.chars().all(is_allowed) && (1..=MAX_NAME_LEN).contains(&text.len()) {
            return Ok(Self(text.to_owned()));
        }
        Err(format!(
            "{text:?} must be 1 to {MAX_NAME_LEN} letters, digits, spaces, _, - or ."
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
            port: DEFAULT_PORT,
        }
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} must be host:port or :port, such as 127.0.0.1:10164");
        let (host, port) = text.trim().rsplit_once(':').ok_or_else(invalid)?;
        let in_brackets = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        let host = in_brackets.unwrap_or(host);
        let is_name_or_ipv4 = host
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
        if !is_name_or_ipv4 && host.parse::<Ipv6Addr>().is_err() {
            return Err(invalid());
        }
        Ok(Self {
            host: host.into(),
            port: port.parse().map_err(|_| invalid())?,
        })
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

/// A setting with its line in the file, for errors. Settings that differ only in their lines are equal.
#[derive(Clone, Debug)]
pub struct At<T> {
    pub value: T,
    /// 0 if it is not known.
    pub line: u64,
}

impl<T> At<T> {
    pub fn without_line(value: T) -> Self {
        Self { value, line: 0 }
    }

    pub(super) fn known_line(&self) -> Option<u64> {
        (self.line > 0).then_some(self.line)
    }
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

impl<T: FromStr> FromStr for At<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self::without_line)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let spanned = serde_saphyr::Spanned::deserialize(yaml)?;
        Ok(Self {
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
