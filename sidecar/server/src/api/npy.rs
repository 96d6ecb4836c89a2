//! Arrays as NumPy's `.npy` files, of any version, axis order and byte order.

use bytes::Bytes;
use npyz::{Endianness, NpyHeader, Order, TypeChar, TypeStr};
use paceline_core::{ArraySpec, DType, Element, Layout, list};
use paceline_protocol::Fault;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const HEADER_BYTES: usize = 10_000;
/// The header's parser recurses, and backtracks at each level.
const HEADER_DEPTH: i32 = 10;

pub fn read(mut body: Bytes, dtype: Option<DType>) -> Result<(ArraySpec, Bytes), Fault> {
    let refuse =
        |cause: &dyn std::fmt::Display| Fault::usage(format!("the body is no .npy file: {cause}"));
    let head = body.split_to(header_end(&body).map_err(|cause| refuse(&cause))?);
    let header = NpyHeader::from_reader(&head[..]).map_err(|error| refuse(&error))?;
    if header.uses_pickled_array() {
        return Err(Fault::usage(
            "the .npy file holds pickled objects; only types of a fixed size can be sent",
        ));
    }
    let descr = header.dtype();
    let array = ArraySpec::new(element(&descr, dtype)?, header.shape());
    array.check()?;
    if array.bytes() != body.len() as u64 {
        return Err(refuse(&format_args!(
            "{array} takes {} bytes, and it has {}",
            array.bytes(),
            body.len()
        )));
    }
    let size = array.element.bytes();
    let mut data =
        if header.order() == Order::Fortran { to_c_order(&array, &body) } else { body.into() };
    if !data.is_empty() && is_foreign(&descr) {
        data.chunks_exact_mut(size).for_each(|element| to_native(&descr, element));
    }
    Ok((array, data.into()))
}

pub fn has_header(body: &[u8]) -> bool {
    header_end(body).is_ok()
}

fn header_end(body: &[u8]) -> Result<usize, String> {
    let (start, len) = match body.strip_prefix(MAGIC) {
        Some([1, _, a, b, ..]) => (10, u16::from_le_bytes([*a, *b]) as usize),
        Some([2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return Err("it does not start with NumPy's magic bytes and a known version".into()),
    };
    let text = body.get(start..start + len).ok_or("its header is cut short")?;
    let mut depths = text.iter().scan(0, |depth, byte| {
        *depth =
            (*depth + i32::from(b"([{".contains(byte)) - i32::from(b")]}".contains(byte))).max(0);
        Some(*depth)
    });
    if len > HEADER_BYTES || depths.any(|depth| depth > HEADER_DEPTH) {
        return Err(format!("its header may have {HEADER_BYTES} bytes and {HEADER_DEPTH} levels"));
    }
    Ok(start + len)
}

fn element(descr: &npyz::DType, asked: Option<DType>) -> Result<Element, Fault> {
    let description = describe(descr);
    let number = DType::ALL.iter().copied().find(|dtype| description == describe_number(*dtype));
    match (number, asked) {
        // NumPy saves `bfloat16` as two untyped bytes, which only the parameter can name.
        (Some(DType::BFloat16), Some(DType::BFloat16)) => Ok(DType::BFloat16.into()),
        (None | Some(DType::BFloat16), None) => {
            let bytes = descr.num_bytes().and_then(|bytes| bytes.try_into().ok());
            Ok(Element::Opaque {
                description,
                bytes: bytes.ok_or_else(|| Fault::usage("the .npy type is too large"))?,
            })
        }
        (Some(dtype), _) if asked.is_none_or(|asked| asked == dtype) => Ok(dtype.into()),
        (_, asked) => {
            let held = number.map_or(description, |dtype| dtype.to_string());
            Err(Fault::usage(format!("the .npy file holds {held}, but dtype says {}", list(asked))))
        }
    }
}

fn native_order() -> &'static str {
    Endianness::of_machine().to_str()
}

fn describe_number(dtype: DType) -> String {
    let kind = match dtype {
        DType::BFloat16 => return "'|V2'".into(),
        DType::Bool => 'b',
        DType::Int8 | DType::Int16 | DType::Int32 | DType::Int64 => 'i',
        DType::UInt8 | DType::UInt16 | DType::UInt32 | DType::UInt64 => 'u',
        DType::Float16 | DType::Float32 | DType::Float64 => 'f',
        DType::Complex64 | DType::Complex128 => 'c',
    };
    format!("'{}{kind}{}'", if dtype.bytes() == 1 { "|" } else { native_order() }, dtype.bytes())
}

/// What Python's `repr` gives for the type in native byte order, so that both front ends agree on it.
fn describe(descr: &npyz::DType) -> String {
    match descr {
        npyz::DType::Plain(plain) => {
            let order = if word_bytes(plain) == 1 { "|" } else { native_order() };
            format!("'{order}{}'", &plain.to_string()[1..])
        }
        npyz::DType::Record(fields) => {
            let field = |field: &npyz::Field| {
                format!("('{}', {})", field.name.escape_debug(), describe(&field.dtype))
            };
            format!("[{}]", list(fields.iter().map(field)))
        }
        npyz::DType::Array(..) => {
            let (mut shape, mut inner) = (Vec::new(), descr);
            while let npyz::DType::Array(len, next) = inner {
                shape.push(*len);
                inner = next;
            }
            format!("{}, {}", describe(inner), tuple(&shape))
        }
    }
}

fn tuple(shape: &[u64]) -> String {
    format!("({}{})", list(shape), if shape.len() == 1 { "," } else { "" })
}

/// The unit that byte order applies to.
fn word_bytes(plain: &TypeStr) -> usize {
    match plain.type_char() {
        TypeChar::ByteStr | TypeChar::RawData => 1,
        TypeChar::UnicodeStr => 4,
        TypeChar::Complex => plain.size_field() as usize / 2,
        _ => plain.size_field() as usize,
    }
}

fn is_foreign(descr: &npyz::DType) -> bool {
    match descr {
        npyz::DType::Plain(plain) => {
            ![Endianness::of_machine(), Endianness::Irrelevant].contains(&plain.endianness())
        }
        npyz::DType::Array(_, inner) => is_foreign(inner),
        npyz::DType::Record(fields) => fields.iter().any(|field| is_foreign(&field.dtype)),
    }
}

fn to_native(descr: &npyz::DType, mut bytes: &mut [u8]) {
    let size = |descr: &npyz::DType| descr.num_bytes().unwrap_or(0);
    match descr {
        npyz::DType::Plain(plain) if is_foreign(descr) => {
            bytes.chunks_exact_mut(word_bytes(plain).max(1)).for_each(<[u8]>::reverse);
        }
        npyz::DType::Plain(_) => {}
        npyz::DType::Array(_, inner) => {
            bytes.chunks_exact_mut(size(inner).max(1)).for_each(|item| to_native(inner, item))
        }
        npyz::DType::Record(fields) => {
            for field in fields {
                let (this, rest) = std::mem::take(&mut bytes).split_at_mut(size(&field.dtype));
                to_native(&field.dtype, this);
                bytes = rest;
            }
        }
    }
}

fn to_c_order(array: &ArraySpec, data: &[u8]) -> Vec<u8> {
    let size = array.element.bytes();
    let stride = |next: &mut isize, len: &u64| Some(std::mem::replace(next, *next * *len as isize));
    let strides: Vec<isize> = array.shape.iter().scan(size as isize, stride).collect();
    let mut packed = Vec::with_capacity(data.len());
    Layout::strided(size, &array.shape, &strides).for_each_run(0..data.len(), |at, len| {
        packed.extend_from_slice(&data[at as usize..][..len])
    });
    packed
}

/// All of the file that comes before the data.
pub fn header(array: &ArraySpec) -> Vec<u8> {
    let descr = match &array.element {
        Element::Number(dtype) => describe_number(*dtype),
        Element::Opaque { description, .. } => description.clone(),
    };
    let text =
        format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {}, }}", tuple(&array.shape));
    // Only version 3 may hold UTF-8, and some readers know only version 1.
    let (version, length_bytes) = if text.is_ascii() { (1, 2) } else { (3, 4) };
    let start = MAGIC.len() + 2 + length_bytes;
    let end = (start + text.len() + 1).next_multiple_of(64);
    let mut file =
        [MAGIC, &[version, 0], &(end - start).to_le_bytes()[..length_bytes], text.as_bytes()]
            .concat();
    file.resize(end - 1, b' ');
    file.push(b'\n');
    file
}
