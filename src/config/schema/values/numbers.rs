//! Durations, sizes and counts.

use std::path::Path;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error};
use serde::{Serialize, Serializer};

use super::forms::{AnyValue, Value, any_value};

type Scalar = AnyValue<serde::de::IgnoredAny>;

/// A duration that may be zero.
#[derive(Clone, Copy, PartialEq)]
pub struct Delay(pub Duration);

impl<'de> Deserialize<'de> for Delay {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a duration with its unit, in quotes, such as \"500ms\", \"10s\" or \"1h\"";
        // This limit keeps every sum of an instant and a duration far from overflow.
        const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);
        let parsed = match any_value(deserializer, EXPECTED)? {
            Scalar::Text(text) => humantime::parse_duration(text.trim()).ok(),
            Scalar::Number(0) => Some(Duration::ZERO),
            _ => None,
        };
        match parsed {
            Some(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            Some(_) => Err(D::Error::custom("this is longer than ten years: choose a shorter time")),
            None => Err(D::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}

/// A duration, or zero for never.
#[derive(Clone, Copy, PartialEq, serde::Deserialize, Serialize)]
#[serde(transparent)]
pub struct DelayOrNever(Delay);

impl Value for DelayOrNever {
    type Setting = Option<Duration>;

    fn read(&self, _: &Path) -> Option<Duration> {
        Some(self.0.0).filter(|duration| !duration.is_zero())
    }

    fn write(setting: &Option<Duration>) -> anyhow::Result<Self> {
        Ok(Self(Delay(setting.unwrap_or_default())))
    }
}

/// A duration above zero.
#[derive(Clone, Copy, PartialEq)]
pub struct Period(pub Duration);

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let duration = Some(Delay::deserialize(deserializer)?.0).filter(|duration| !duration.is_zero());
        duration.map(Self).ok_or_else(|| D::Error::custom("this must be longer than zero"))
    }
}

/// The lifetime of a session ticket or of its key.
#[derive(Clone, Copy, PartialEq)]
pub struct TicketPeriod(Duration);

impl<'de> Deserialize<'de> for TicketPeriod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // RFC 8446, section 4.6.1, forbids longer tickets.
        const WEEK: Duration = Duration::from_secs(7 * 86_400);
        match Period::deserialize(deserializer)?.0 {
            period if (Duration::from_secs(1)..=WEEK).contains(&period) => Ok(Self(period)),
            _ => Err(D::Error::custom("this must be from \"1s\" to \"7d\"")),
        }
    }
}

macro_rules! durations {
    ($($kind:ident),*) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&with_unit(self.0))
            }
        }

        impl Value for $kind {
            type Setting = Duration;

            fn read(&self, _: &Path) -> Duration {
                self.0
            }

            fn write(setting: &Duration) -> anyhow::Result<Self> {
                Ok(Self(*setting))
            }
        }
    )*};
}

durations!(Delay, Period, TicketPeriod);

/// Uses the largest unit that divides the duration, because humantime would write a year in months and seconds.
fn with_unit(duration: Duration) -> String {
    let units = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)];
    match units.iter().find(|(_, size)| duration.as_secs().is_multiple_of(*size)) {
        Some((unit, size)) if duration.subsec_nanos() == 0 && !duration.is_zero() => {
            format!("{}{unit}", duration.as_secs() / size)
        }
        _ => humantime::format_duration(duration).to_string(),
    }
}

/// A size, written as a number or with a unit.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Bytes(pub u64);

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a number of bytes, or a size such as \"256KiB\" or \"1MiB\"";
        let parsed = match any_value(deserializer, EXPECTED)? {
            Scalar::Number(number) => u64::try_from(number).ok(),
            Scalar::Text(text) => size(&text),
            _ => None,
        };
        parsed.map(Self).ok_or_else(|| D::Error::custom(format!("expected {EXPECTED}")))
    }
}

impl Value for Bytes {
    type Setting = u64;

    fn read(&self, _: &Path) -> u64 {
        self.0
    }

    fn write(setting: &u64) -> anyhow::Result<Self> {
        Ok(Self(*setting))
    }
}

fn size(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
    let shift = match text[digits.len()..].trim().to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kib" => 10,
        "m" | "mib" => 20,
        "g" | "gib" => 30,
        _ => return None,
    };
    digits.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Count<const MIN: usize, const MAX: usize = { i32::MAX as usize }>(pub usize);

impl<'de, const MIN: usize, const MAX: usize> Deserialize<'de> for Count<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match any_value(deserializer, "a whole number")? {
            Scalar::Number(number) if (MIN as i64..=MAX as i64).contains(&number) => Ok(Self(number as usize)),
            _ => Err(D::Error::custom(format!("expected a whole number from {MIN} to {MAX}, without quotes"))),
        }
    }
}

impl<const MIN: usize, const MAX: usize> Value for Count<MIN, MAX> {
    type Setting = usize;

    fn read(&self, _: &Path) -> usize {
        self.0
    }

    fn write(setting: &usize) -> anyhow::Result<Self> {
        Ok(Self(*setting))
    }
}
