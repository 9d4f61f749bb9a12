//! The lists `counters` and `sessions`. An entry is a mapping, or just the word for a preset or a kind.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};

use super::At;
use super::list::{ListItem, OneOrMany};

/// The settings of a group or of a session.
pub trait Source: DeserializeOwned {
    /// What a word in place of the mapping names.
    type Word: ListItem + JsonSchema;

    fn from_word(word: Self::Word) -> Self;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sources<T>(pub Vec<At<T>>);

/// A mapping that tells whether it had a key.
struct CountedKeys<A> {
    mapping: A,
    keys: usize,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for CountedKeys<A> {
    type Error = A::Error;

    fn next_key_seed<K: de::DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let key = self.mapping.next_key_seed(seed)?;
        self.keys += usize::from(key.is_some());
        Ok(key)
    }

    fn next_value_seed<V: de::DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> Result<V::Value, A::Error> {
        self.mapping.next_value_seed(seed)
    }
}

/// The sources in one item of the list.
struct Entry<T>(Vec<T>);

struct EntryVisitor<T>(PhantomData<T>);

impl<'de, T: Source> Visitor<'de> for EntryVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a word, or keys with values")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        let words = OneOrMany::<T::Word>::deserialize(de::value::StrDeserializer::<E>::new(text))?;
        Ok(words.0.into_iter().map(T::from_word).collect())
    }

    fn visit_map<A: MapAccess<'de>>(self, mapping: A) -> Result<Vec<T>, A::Error> {
        Ok(vec![T::deserialize(MapAccessDeserializer::new(mapping))?])
    }
}

impl<'de, T: Source> Deserialize<'de> for Entry<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(EntryVisitor(PhantomData)).map(Self)
    }
}

/// The whole list. Without brackets, its entries do not know their line.
struct List<T>(Vec<At<T>>);

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Source> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<At<T>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        let sources = EntryVisitor::<T>(PhantomData).visit_str::<E>(text)?;
        Ok(sources.into_iter().map(At::without_line).collect())
    }

    fn visit_map<A: MapAccess<'de>>(self, mapping: A) -> Result<Self::Value, A::Error> {
        let mut mapping = CountedKeys { mapping, keys: 0 };
        let source = T::deserialize(MapAccessDeserializer::new(&mut mapping))?;
        if mapping.keys == 0 {
            return Err(de::Error::custom(
                "write [] for none, or leave the key out for the default",
            ));
        }
        Ok(vec![At::without_line(source)])
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut sources = Vec::new();
        while let Some(At { value, line }) = items.next_element::<At<Entry<T>>>()? {
            sources.extend(value.0.into_iter().map(|value| At { value, line }));
        }
        Ok(sources)
    }
}

impl<'de, T: Source> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(ListVisitor(PhantomData)).map(Self)
    }
}

impl<'de, T: Source> Deserialize<'de> for Sources<T> {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let list = At::<List<T>>::deserialize(yaml)?;
        let List(mut sources) = list.value;
        for source in &mut sources {
            source.line = source.known_line().unwrap_or(list.line);
        }
        Ok(Self(sources))
    }
}

impl<T: Source + JsonSchema> JsonSchema for Sources<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}s", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mapping = generator.subschema_for::<T>();
        let word = generator.subschema_for::<T::Word>();
        let list = json_schema!({"type": "array", "items": {"anyOf": [mapping, word]}});
        json_schema!({"anyOf": [mapping, word, list]})
    }
}
