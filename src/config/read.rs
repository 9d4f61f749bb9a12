//! How settings are deserialized: from text, from one of some words, or from no value at all.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, Visitor};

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

pub fn from_text<'de, T: FromStr<Err: fmt::Display>, D: Deserializer<'de>>(
    yaml: D,
) -> Result<T, D::Error> {
    yaml.deserialize_string(TextVisitor(PhantomData))
}

/// A key with no value is the same as one that is left out. An empty variable gives that, and so do commented lines.
pub fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    yaml: D,
) -> Result<T, D::Error> {
    Option::deserialize(yaml).map(Option::unwrap_or_default)
}

/// Like [`or_default`], for keys whose default is in the section's `Default` and not in their type's.
/// It declares a module of functions for `deserialize_with`, each named as its key.
macro_rules! section_defaults {
    (mod $module:ident for $section:ty { $($key:ident: $type:ty),* $(,)? }) => {
        mod $module {
            use super::*;

            $(pub fn $key<'de, D: serde::Deserializer<'de>>(yaml: D) -> Result<$type, D::Error> {
                let value: Option<$type> = serde::Deserialize::deserialize(yaml)?;
                Ok(value.unwrap_or_else(|| <$section>::default().$key))
            })*
        }
    };
}
pub(super) use section_defaults;

/// A mapping without the entries that have no value.
pub fn entries<'de, K, V, D>(yaml: D) -> Result<BTreeMap<K, V>, D::Error>
where
    K: Deserialize<'de> + Ord + AsRef<str>,
    V: Deserialize<'de>,
    D: Deserializer<'de>,
{
    let written: BTreeMap<K, Option<V>> = or_default(yaml)?;
    let mut entries = BTreeMap::new();
    for (key, value) in written {
        match value {
            Some(value) => {
                entries.insert(key, value);
            }
            // YAML reads `{name:value}` as one key with no value.
            None if key.as_ref().contains(':') => {
                return Err(de::Error::custom("add a space after the colon of a name"));
            }
            None => {}
        }
    }
    Ok(entries)
}

/// Makes settings of types that parse from text. Each is given with its JSON Schema.
macro_rules! text_settings {
    ($($type:ty: $schema:tt),* $(,)?) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
                $crate::config::read::from_text(yaml)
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
                for choice in Self::ALL {
                    if choice.word().eq_ignore_ascii_case(text.trim()) {
                        return Ok(*choice);
                    }
                }
                Err(format!("{text:?} is not one of {}", [$($word),*].join(", ")))
            }
        }

        impl $crate::config::list::ListItem for $type {}

        $crate::config::read::text_settings!($type: {"enum": [$($word),*]});
    };
}
pub(super) use choice;
