//! How a value becomes a setting, and the forms that any value can take.

use std::fmt;
use std::marker::PhantomData;
use std::path::Path;
use std::str::FromStr;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde::{Serialize, Serializer};

/// A kind of value in the file, and the setting that it stands for.
pub trait Value: Sized {
    type Setting;

    /// Relative paths start at `folder`.
    fn read(&self, folder: &Path) -> Self::Setting;

    /// Paths come out absolute, so the value means the same wherever it is saved.
    fn write(setting: &Self::Setting) -> anyhow::Result<Self>;
}

/// Writes a setting that may be absent.
pub fn optional<V: Value>(setting: &Option<V::Setting>) -> anyhow::Result<Option<V>> {
    setting.as_ref().map(V::write).transpose()
}

impl<V: Value> Value for Vec<V> {
    type Setting = Vec<V::Setting>;

    fn read(&self, folder: &Path) -> Self::Setting {
        self.iter().map(|value| value.read(folder)).collect()
    }

    fn write(setting: &Self::Setting) -> anyhow::Result<Self> {
        setting.iter().map(V::write).collect()
    }
}

/// A type with a form as a string, which its `FromStr` reads.
pub trait Spelled {
    fn text(&self) -> String;
}

/// A string that `T` parses.
#[derive(Clone)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.trim().parse().map(Self).map_err(D::Error::custom)
    }
}

impl<T: Spelled> Serialize for Parsed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.text())
    }
}

impl<T: Spelled> PartialEq for Parsed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.text() == other.0.text()
    }
}

/// One value in any of TOML's simple forms, or a table, so that each type can say in its own words what it wants.
pub(super) enum AnyValue<T> {
    Flag(bool),
    Number(i64),
    Text(String),
    Table(T),
}

pub(super) fn any_value<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
    wanted: &'static str,
) -> Result<AnyValue<T>, D::Error> {
    struct Any<T>(&'static str, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Any<T> {
        type Value = AnyValue<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_bool<E>(self, flag: bool) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Flag(flag))
        }

        fn visit_i64<E>(self, number: i64) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Number(number))
        }

        fn visit_str<E>(self, text: &str) -> Result<AnyValue<T>, E> {
            Ok(AnyValue::Text(text.to_owned()))
        }

        fn visit_map<M: MapAccess<'de>>(self, map: M) -> Result<AnyValue<T>, M::Error> {
            T::deserialize(MapAccessDeserializer::new(map)).map(AnyValue::Table)
        }
    }

    deserializer.deserialize_any(Any(wanted, PhantomData))
}

/// A table, or a string that stands for its main key.
#[derive(Clone, PartialEq)]
pub struct TextOrTable<T>(pub T);

impl<'de, T: Deserialize<'de> + FromStr<Err = String>> Deserialize<'de> for TextOrTable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a string in quotes, or a table in braces";
        match any_value(deserializer, EXPECTED)? {
            AnyValue::Text(text) => text.parse().map(Self).map_err(D::Error::custom),
            AnyValue::Table(table) => Ok(Self(table)),
            _ => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

impl<T: Serialize + Spelled + FromStr + PartialEq> Serialize for TextOrTable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = self.0.text();
        match text.parse::<T>() {
            Ok(short) if short == self.0 => serializer.serialize_str(&text),
            _ => self.0.serialize(serializer),
        }
    }
}

/// A table, `true` for its defaults, or `false` for none.
#[derive(Clone, PartialEq)]
pub struct Switch<T>(pub Option<T>);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Switch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "true, false, or a table in braces";
        match any_value(deserializer, EXPECTED)? {
            AnyValue::Flag(on) => Ok(Self(on.then(T::default))),
            AnyValue::Table(table) => Ok(Self(Some(table))),
            _ => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

impl<T: Serialize + Default + PartialEq> Serialize for Switch<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(table) if *table != T::default() => table.serialize(serializer),
            table => serializer.serialize_bool(table.is_some()),
        }
    }
}

/// What a [`TextOrTable`] takes, or `false` for none.
#[derive(Clone, PartialEq)]
pub struct OrOff<T>(pub Option<T>);

impl<'de, T: Deserialize<'de> + FromStr<Err = String>> Deserialize<'de> for OrOff<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a string in quotes, a table in braces, or false";
        match any_value(deserializer, EXPECTED)? {
            AnyValue::Flag(false) => Ok(Self(None)),
            AnyValue::Text(text) => text.parse().map(|table| Self(Some(table))).map_err(D::Error::custom),
            AnyValue::Table(table) => Ok(Self(Some(table))),
            _ => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

impl<T: Serialize> Serialize for OrOff<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(table) => table.serialize(serializer),
            None => serializer.serialize_bool(false),
        }
    }
}
