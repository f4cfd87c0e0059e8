//! The JSON that EasyNetQ writes for .NET's types.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::types::{AMQPValue, DecimalValue, FieldTable, ShortString};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::queues::text;

/// Each level reads what is below it again. A deeper value is left as it is.
const DEEPEST: usize = 32;

/// EasyNetQ 7 writes a collection or bytes as `{"$type": …, "$values": […]}` or `"$value"`, where
/// the member's declared type is another than its value's. This leaves only the value. The rest
/// keeps its text, so that no number is rounded. `None` if nothing is wrapped.
pub(super) fn unwrapped(json: &str) -> Option<String> {
    let whole = json.contains("\"$value").then(|| serde_json::from_str(json).ok())??;
    Some(unwrap(whole, DEEPEST)?.into_owned())
}

fn unwrap(value: &RawValue, depth: usize) -> Option<Cow<'_, str>> {
    let json = value.get();
    if depth == 0 || !json.contains("\"$value") || !json.starts_with(['[', '{']) {
        return Some(json.into());
    }
    if json.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        let items: Option<Vec<_>> = items.into_iter().map(|it| unwrap(it, depth - 1)).collect();
        return Some(format!("[{}]", items?.join(",")).into());
    }
    let members = serde_json::Deserializer::from_str(json).deserialize_map(Members).ok()?;
    match members[..] {
        [(kind, _), (name, inner)]
            if kind.get() == "\"$type\"" && ["\"$values\"", "\"$value\""].contains(&name.get()) =>
        {
            unwrap(inner, depth - 1)
        }
        _ => {
            let member = |(name, value)| Some(format!("{name}:{}", unwrap(value, depth - 1)?));
            let members: Option<Vec<_>> = members.into_iter().map(member).collect();
            Some(format!("{{{}}}", members?.join(",")).into())
        }
    }
}

/// Reads an object's members in their order.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(&'de RawValue, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// The `Headers` of an error message. EasyNetQ 8 writes each as `{"Type": n, "Value": …}`, and 7
/// as it is.
pub(super) fn headers(json: &RawValue) -> FieldTable {
    table(json, DEEPEST).unwrap_or_default()
}

fn table(json: &RawValue, depth: usize) -> Option<FieldTable> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json.get()).ok()?;
    let entries = members.into_iter().filter(|(name, _)| name != "$type");
    let entries = entries.map(|(name, it)| (ShortString::truncated(name), header(it, depth)));
    Some(entries.collect::<BTreeMap<_, _>>().into())
}

fn header(json: &RawValue, depth: usize) -> AMQPValue {
    let Some(depth) = depth.checked_sub(1) else { return text(json.get()) };
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json.get()).unwrap_or_default();
    let told = match (members.get("Type"), members.get("Value")) {
        (Some(kind), Some(value)) => Some((kind.get().parse().unwrap_or(0), *value)),
        _ if members.contains_key("$type") => [("UnixTime", 12), ("$value", 14), ("$values", 15)]
            .into_iter()
            .find_map(|(name, kind)| Some((kind, *members.get(name)?))),
        _ => None,
    };
    let (kind, value) = told.unwrap_or((0, json));
    typed(kind, value).unwrap_or_else(|| untyped(value, depth))
}

/// By EasyNetQ 8's numbers, for the types that JSON does not show.
fn typed(kind: u8, value: &RawValue) -> Option<AMQPValue> {
    let json = value.get();
    let bytes = || BASE64_STANDARD.decode(serde_json::from_str::<String>(json).ok()?).ok();
    Some(match kind {
        3 => AMQPValue::ShortShortUInt(json.parse().ok()?),
        4 => AMQPValue::ShortShortInt(json.parse().ok()?),
        5 => AMQPValue::ShortInt(json.parse().ok()?),
        6 => AMQPValue::LongInt(json.parse().ok()?),
        7 => AMQPValue::LongUInt(json.parse().ok()?),
        9 => AMQPValue::Float(json.parse().ok()?),
        10 => AMQPValue::Double(json.parse().ok()?),
        11 => {
            let (whole, fraction) = json.split_once('.').unwrap_or((json, ""));
            let digits: i32 = format!("{whole}{fraction}").parse().ok()?;
            // .NET's client keeps the sign in the highest bit.
            let value = digits.unsigned_abs() | u32::from(digits < 0) << 31;
            AMQPValue::DecimalValue(DecimalValue { scale: fraction.len().try_into().ok()?, value })
        }
        12 => AMQPValue::Timestamp(json.parse().ok()?),
        // .NET's client reads every string header as bytes.
        14 => AMQPValue::LongString(bytes()?.into()),
        17 => AMQPValue::ByteArray(bytes()?.into()),
        _ => return None,
    })
}

fn untyped(json: &RawValue, depth: usize) -> AMQPValue {
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json.get()) {
        let items: Vec<_> = items.into_iter().map(|item| header(item, depth)).collect();
        return AMQPValue::FieldArray(items.into());
    }
    match serde_json::from_str(json.get()).unwrap_or_default() {
        Value::Bool(flag) => AMQPValue::Boolean(flag),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => AMQPValue::LongLongInt(whole),
            None => AMQPValue::Double(number.as_f64().unwrap_or_default()),
        },
        Value::String(string) => text(&string),
        _ => table(json, depth).map_or(AMQPValue::Void, AMQPValue::FieldTable),
    }
}
