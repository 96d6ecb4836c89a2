//! The calls and rules of checkpoints in the sidecars' memory, which the package puts together.

use numpy::PyReadonlyArray1;
use paceline::{
    DType, Rank,
    raw::{
        ArraySpec, Destination, Operation, View, Work,
        checkpoint::{self, Call, Label, Resumption, Whereabouts},
    },
};
use pyo3::prelude::*;

use crate::{
    arrays::{Arrays, Given},
    request::Request,
};

fn request(call: Call) -> Request {
    Arrays::default().request(Operation::Checkpoint(call))
}

#[pyfunction]
pub fn reserve(key: String, bytes: u64) -> Request {
    request(Call::Reserve { key, bytes })
}

#[pyfunction]
pub fn send_area(key: String, offset: u64, bytes: u64, dst: u32, tag: i64) -> Request {
    request(Call::Send { key, offset, bytes, dst: Rank(dst), tag })
}

#[pyfunction]
pub fn recv_area(key: String, bytes: u64, src: u32, tag: i64) -> Request {
    request(Call::Recv { key, bytes, src: Rank(src), tag })
}

/// Sends the bytes of all these arrays as one message.
#[pyfunction]
pub fn send_joined(xs: Vec<Given<'_>>, dst: u32, tag: i64) -> PyResult<Request> {
    let mut arrays = Arrays::default();
    let view = View::joined(arrays.take_all(xs)?.iter().map(|x| &x.view));
    let array = ArraySpec::new(DType::UInt8, &[view.bytes() as u64]);
    let operation = Operation::Send { array, dst: Rank(dst), tag };
    Ok(arrays.request(Work::One { operation, input: Some(view), output: Destination::Nowhere }))
}

#[pyfunction]
pub fn resume(warm: bool) -> Request {
    request(Call::Resume(if warm { Resumption::Warm } else { Resumption::Cold }))
}

#[pyfunction]
pub fn locate() -> Request {
    Arrays::default().one(Operation::Checkpoint(Call::Locate), None, None)
}

#[pyfunction]
pub fn zone() -> Request {
    Arrays::default().one(Operation::Checkpoint(Call::Zone), None, None)
}

#[pyfunction]
pub fn keepers(ranks: Vec<[u64; 3]>) -> Vec<Option<u32>> {
    let ranks: Vec<_> = ranks.into_iter().map(Whereabouts::from_words).collect();
    checkpoint::keepers(&ranks).into_iter().map(|keeper| keeper.map(|rank| rank.0)).collect()
}

#[pyfunction]
pub fn newest_whole(labels: Vec<[u64; 6]>) -> Option<Vec<Vec<usize>>> {
    checkpoint::newest_whole(&labels.into_iter().map(Label::from_words).collect::<Vec<_>>())
}

/// A hash that is as fast as memory is.
#[pyfunction]
pub fn digest(py: Python<'_>, data: PyReadonlyArray1<'_, u8>) -> PyResult<u128> {
    let bytes = data.as_slice()?;
    Ok(py.detach(|| xxhash_rust::xxh3::xxh3_128(bytes)))
}
