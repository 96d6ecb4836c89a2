//! Arrays as nested JSON lists. Integers stay exact, and a value that does not fit is refused.

use std::{fmt, iter::repeat_n, ops::Range};

use bytemuck::{bytes_of, pod_read_unaligned};
use bytes::Bytes;
use paceline_core::{ArraySpec, DType, MAX_AXES, Shape, bf16, f16};
use paceline_protocol::Fault;
use serde::de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor};

/// A reply with more values, or more empty lists, comes as `.npy`.
const REPLY_VALUES: u64 = 128 << 20;
const CHUNK_BYTES: usize = 64 << 10;

fn text(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

pub fn is_null(body: &[u8]) -> bool {
    matches!(text(body).trim_ascii(), b"" | b"null")
}

pub fn read(body: &[u8], dtype: DType) -> Result<(ArraySpec, Bytes), Fault> {
    const OTHER_FORMATS: &str = "the Content-Type application/x-npy or application/octet-stream";
    if dtype.is_complex() {
        return Err(Fault::usage(format!(
            "JSON has no complex numbers; send {dtype} with {OTHER_FORMATS}"
        )));
    }
    let mut builder = Builder { dtype, data: Vec::new(), lengths: Vec::new(), axes: None };
    let mut parser = serde_json::Deserializer::from_slice(text(body));
    Level { builder: &mut builder, depth: 0 }.deserialize(&mut parser).and_then(|()| parser.end()).map_err(|error| {
        Fault::usage(if error.is_data() {
            format!("the body is not an array of {dtype}: {error}")
        } else {
            format!(
                "the body is not JSON: {error}; send an array such as [1, 2.5, \"NaN\"], or name \
                 another format with {OTHER_FORMATS}"
            )
        })
    })?;
    let shape: Shape = builder.lengths.into_iter().flatten().collect();
    Ok((ArraySpec::new(dtype, &shape), builder.data.into()))
}

struct Builder {
    dtype: DType,
    data: Vec<u8>,
    /// The length of the first list to end at each depth, which all others there must have.
    lengths: Vec<Option<u64>>,
    /// The depth at which the values lie.
    axes: Option<usize>,
}

impl Builder {
    /// `integer` is set if the value is exactly that integer.
    fn push(&mut self, float: f64, integer: Option<i128>) -> Option<()> {
        macro_rules! integer {
            ($int:ty) => {
                self.data.extend(<$int>::try_from(integer?).ok()?.to_ne_bytes())
            };
        }
        macro_rules! float {
            ($rounded:expr) => {{
                let rounded =
                    Some($rounded).filter(|rounded| rounded.is_finite() == float.is_finite())?;
                self.data.extend_from_slice(bytes_of(&rounded))
            }};
        }
        match self.dtype {
            DType::Bool => self.data.push(integer.filter(|value| matches!(value, 0 | 1))? as u8),
            DType::Int8 => integer!(i8),
            DType::Int16 => integer!(i16),
            DType::Int32 => integer!(i32),
            DType::Int64 => integer!(i64),
            DType::UInt8 => integer!(u8),
            DType::UInt16 => integer!(u16),
            DType::UInt32 => integer!(u32),
            DType::UInt64 => integer!(u64),
            DType::Float16 => float!(f16::from_f64_const(float)),
            DType::BFloat16 => float!(bf16::from_f64(float)),
            DType::Float32 => float!(float as f32),
            DType::Float64 => float!(float),
            DType::Complex64 | DType::Complex128 => return None,
        }
        Some(())
    }
}

/// A value, or a list, inside `depth` lists.
struct Level<'a> {
    builder: &'a mut Builder,
    depth: usize,
}

impl Level<'_> {
    fn value<E: de::Error>(
        self,
        shown: impl fmt::Display,
        float: f64,
        integer: Option<i128>,
    ) -> Result<(), E> {
        if *self.builder.axes.get_or_insert(self.depth) != self.depth
            || self.builder.lengths.len() > self.depth
        {
            return Err(E::custom("it is ragged, with a value where others have a list"));
        }
        let dtype = self.builder.dtype;
        self.builder
            .push(float, integer)
            .ok_or_else(|| E::custom(format_args!("{shown} does not fit {dtype}")))
    }
}

impl<'de> DeserializeSeed<'de> for Level<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Level<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list, a number, \"NaN\", \"Infinity\" or \"-Infinity\"")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        if self.builder.dtype != DType::Bool {
            return Err(E::custom(format_args!("{value} needs the parameter dtype=bool")));
        }
        self.visit_u64(value.into())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.value(value, value as f64, Some(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.value(value, value as f64, Some(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        // Past 2^53 the parser has already rounded, so the integer that was meant is unknown.
        let exact = value.fract() == 0.0 && value.abs() < (1u64 << 53) as f64;
        self.value(format_args!("{value:?}"), value, exact.then_some(value as i128))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        match value.parse::<f64>() {
            Ok(float) if !value.contains(|c: char| c.is_ascii_digit()) => {
                self.value(value, float, None)
            }
            _ => Err(E::invalid_value(
                de::Unexpected::Str(&value[..value.floor_char_boundary(40)]),
                &self,
            )),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let Self { builder, depth } = self;
        if builder.axes.is_some_and(|axes| axes <= depth) {
            return Err(de::Error::custom("it is ragged, with a list where others have a value"));
        }
        if depth == MAX_AXES {
            return Err(de::Error::custom(format_args!("it has more than {MAX_AXES} axes")));
        }
        if builder.lengths.len() == depth {
            builder.lengths.push(None);
        }
        let mut len = 0;
        while items.next_element_seed(Level { builder, depth: depth + 1 })?.is_some() {
            len += 1;
        }
        match *builder.lengths[depth].get_or_insert(len) {
            first if first == len => Ok(()),
            first => Err(de::Error::custom(format_args!(
                "it is ragged, with lengths {first} and {len} on axis {depth}"
            ))),
        }
    }
}

/// Makes the text a chunk at a time, since all of it can take twelve times the array's size.
pub struct Writer {
    dtype: DType,
    data: Bytes,
    /// For each level of lists down to the first that is empty, how many leaves such a list holds.
    spans: Vec<u64>,
    /// The values, or else the empty lists, that are still to write.
    leaves: Range<u64>,
}

impl Writer {
    /// Returns `None` for an array that JSON cannot hold.
    pub fn new(array: &ArraySpec, data: Bytes) -> Option<Self> {
        let dtype = array.element.number().ok().filter(|dtype| !dtype.is_complex())?;
        let lengths = array.shape.split(|len| *len == 0).next()?;
        let spans: Vec<u64> = (0..lengths.len()).map(|at| lengths[at..].iter().product()).collect();
        let leaves = 0..spans.first().copied().unwrap_or(1);
        (leaves.end <= REPLY_VALUES).then_some(Self { dtype, data, spans, leaves })
    }
}

impl Iterator for Writer {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let mut json = Vec::new();
        let size = self.dtype.bytes();
        let lists_between =
            |at: u64| self.spans.iter().rev().take_while(|span| at.is_multiple_of(**span)).count();
        while json.len() < CHUNK_BYTES
            && let Some(at) = self.leaves.next()
        {
            json.extend(repeat_n(b'[', lists_between(at)));
            match self.data.chunks_exact(size).nth(at as usize) {
                Some(value) => write_value(&mut json, self.dtype, value)?,
                None => json.extend(b"[]"),
            }
            json.extend(repeat_n(b']', lists_between(at + 1)));
            json.push(if self.leaves.is_empty() { b'\n' } else { b',' });
        }
        (!json.is_empty()).then(|| json.into())
    }
}

fn write_value(json: &mut Vec<u8>, dtype: DType, bytes: &[u8]) -> Option<()> {
    macro_rules! plain {
        ($type:ty) => {
            serde_json::to_writer(json, &pod_read_unaligned::<$type>(bytes))
        };
    }
    // Written as the exact `float64`, so that a reader of any precision gets the same number.
    let float = |json, value: f64| match value {
        f64::INFINITY => serde_json::to_writer(json, "Infinity"),
        f64::NEG_INFINITY => serde_json::to_writer(json, "-Infinity"),
        _ if value.is_nan() => serde_json::to_writer(json, "NaN"),
        _ => serde_json::to_writer(json, &value),
    };
    let written = match dtype {
        DType::Bool => serde_json::to_writer(json, &(bytes[0] != 0)),
        DType::Int8 => plain!(i8),
        DType::Int16 => plain!(i16),
        DType::Int32 => plain!(i32),
        DType::Int64 => plain!(i64),
        DType::UInt8 => plain!(u8),
        DType::UInt16 => plain!(u16),
        DType::UInt32 => plain!(u32),
        DType::UInt64 => plain!(u64),
        DType::Float16 => float(json, pod_read_unaligned::<f16>(bytes).into()),
        DType::BFloat16 => float(json, pod_read_unaligned::<bf16>(bytes).into()),
        DType::Float32 => float(json, pod_read_unaligned::<f32>(bytes).into()),
        DType::Float64 => float(json, pod_read_unaligned(bytes)),
        DType::Complex64 | DType::Complex128 => return None,
    };
    written.ok()
}
