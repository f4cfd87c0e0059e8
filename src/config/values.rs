//! Strict readers for single values.
//!
//! The environment holds only strings, so each reader takes its value in quotes too. None of them
//! repeats what it was given: that could be a password under the wrong key.

use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error};
use serde_json::Value;

pub(super) fn whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(input: D) -> Result<T, D::Error> {
    let number = match Value::deserialize(input)? {
        Value::Number(number) => number.as_u64(),
        Value::String(text) => text.trim().parse().ok(),
        _ => None,
    };
    number
        .and_then(|number| T::try_from(number).ok())
        .ok_or_else(|| Error::custom("expected a positive whole number, such as 100"))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let value = Value::deserialize(input)?;
    let text = value.as_str().unwrap_or_default().trim();
    // humantime reads "5M" as five months, where most people mean minutes.
    if text.contains('M') {
        return Err(Error::custom("expected a unit in lower case, such as \"5m\" or \"500ms\""));
    }
    humantime::parse_duration(text).map_err(|_| {
        Error::custom(
            "expected a duration with a unit, such as \"500ms\", \"7s\", \"5m\" or \"1h\"",
        )
    })
}

pub(super) fn flag<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    let flag = match Value::deserialize(input)? {
        Value::Bool(flag) => Some(flag),
        Value::String(text) => text.trim().to_lowercase().parse().ok(),
        _ => None,
    };
    flag.ok_or_else(|| Error::custom("expected true or false"))
}

pub(super) fn some_whole<'de, D: Deserializer<'de>, T: TryFrom<u64>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    whole(input).map(Some)
}

pub(super) fn some_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}

pub(super) fn some_flag<'de, D: Deserializer<'de>>(input: D) -> Result<Option<bool>, D::Error> {
    flag(input).map(Some)
}

/// A list, or one string with commas in it.
pub(super) fn some_list<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Vec<String>>, D::Error> {
    match Value::deserialize(input)? {
        Value::String(text) => {
            Ok(Some(text.split(',').map(|item| item.trim().to_owned()).collect()))
        }
        list => Vec::deserialize(list)
            .map(Some)
            .map_err(|_| Error::custom("expected a list of strings")),
    }
}

/// A string, or a list of them to be joined by commas.
pub(super) fn some_joined<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(input)? {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        list => Vec::<String>::deserialize(list)
            .map(|items| Some(items.join(",")))
            .map_err(|_| Error::custom("expected a string, or a list of strings")),
    }
}
