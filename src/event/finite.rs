//! Finds the numbers in a value that JSON cannot hold.

use serde::Serialize;
use serde::ser::{self, Error as _};
use serde_json::{Error, Result};

/// A serializer that writes nothing, and fails on NaN or an infinity.
pub(super) struct Check;

macro_rules! methods {
    ($($name:ident($($type:ty),*)),+ => $output:ty = $value:expr) => {$(
        fn $name(self, $(_: $type),*) -> Result<$output> {
            Ok($value)
        }
    )+};
}

impl ser::Serializer for Check {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f64(self, number: f64) -> Result<()> {
        if number.is_finite() {
            Ok(())
        } else {
            Err(Error::custom(format!("JSON has no number {number}")))
        }
    }

    fn serialize_f32(self, number: f32) -> Result<()> {
        self.serialize_f64(number.into())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        _: &str,
        value: &T,
    ) -> Result<()> {
        value.serialize(self)
    }

    methods! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_none(), serialize_unit(),
        serialize_unit_struct(&str), serialize_unit_variant(&str, u32, &str)
        => () = ()
    }

    methods! {
        serialize_seq(Option<usize>), serialize_map(Option<usize>), serialize_tuple(usize),
        serialize_tuple_struct(&str, usize), serialize_tuple_variant(&str, u32, &str, usize),
        serialize_struct(&str, usize), serialize_struct_variant(&str, u32, &str, usize)
        => Self = Self
    }
}

macro_rules! containers {
    ($($container:ident { $($method:ident($($name:ty)?)),+ })+) => {$(
        impl ser::$container for Check {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<()> {
                value.serialize(Self)
            })+

            fn end(self) -> Result<()> {
                Ok(())
            }
        }
    )+};
}

containers! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(&str) }
    SerializeStructVariant { serialize_field(&str) }
}
