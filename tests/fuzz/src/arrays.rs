//! An HTTP body in any format. What is read must fit its shape, and come back the same from a
//! reply.

use bytes::Bytes;
use paceline_core::DType;
use paceline_sidecar::parsers::Format;

use crate::Target;

pub const TARGET: Target = Target { name: "arrays", run, seeds };

fn run(data: &[u8]) -> bool {
    let [format, dtype, body @ ..] = data else { return false };
    let format = Format::ALL[usize::from(*format) % 3];
    let dtype = DType::ALL.get(usize::from(*dtype));
    let Ok((array, data)) = format.read(Bytes::copy_from_slice(body), dtype.copied()) else {
        return false;
    };
    assert_eq!(array.bytes(), data.len() as u64);
    let (format, reply) = format.write(&array, data.clone());
    let reply: Bytes = reply.flatten().collect();
    assert_eq!(format.read(reply, dtype.copied()), Ok((array, data)));
    true
}

fn npy(version: u8, descr: &str, shape: &str, data_bytes: usize) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': True, 'shape': {shape}, }}\n");
    let length = &header.len().to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    [&b"\x01\xff\x93NUMPY"[..], &[version, 0], length, header.as_bytes(), &vec![1; data_bytes]]
        .concat()
}

fn seeds() -> Vec<Vec<u8>> {
    vec![
        b"\x00\xff[[1.5e3, \"NaN\"], [-0, \"-Infinity\"]]".into(),
        b"\x00\x08\xef\xbb\xbf[18446744073709551615]\r\n".into(),
        b"\x00\x00[[[], []], [[], []]]".into(),
        b"\x02\x02abcd".into(),
        npy(1, "'>f4'", "(2, 3)", 24),
        npy(2, "'<M8[ns]'", "()", 8),
        npy(3, "[('a', '>i2', (2,)), ('b', [('c', '>U1'), ('', '|V1')])]", "(2,)", 18),
    ]
}
