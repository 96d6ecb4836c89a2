//! Reads the DLPack capsule of an array from another library.

use dlpark::python::{ImportedDlpack, from_dlpack};
use pyo3::{exceptions::PyBufferError, prelude::*};

/// The description of an array. Its memory stays valid for as long as this object lives.
#[pyclass(frozen, module = "paceline._native")]
pub struct DLPackTensor {
    /// The address of the first element.
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    shape: Vec<i64>,
    /// In elements. `None` stands for C order.
    #[pyo3(get)]
    strides: Option<Vec<i64>>,
    #[pyo3(get)]
    type_code: u8,
    #[pyo3(get)]
    bits: u8,
    #[pyo3(get)]
    lanes: u16,
    _owner: ImportedDlpack,
}

#[pymethods]
impl DLPackTensor {
    /// Consumes a capsule that `__dlpack__` has returned.
    #[new]
    fn new(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        let owner = from_dlpack(capsule.as_borrowed(), None, None)?;
        let tensor = owner.validate().map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let dtype = tensor.dtype();
        Ok(Self {
            address: tensor.data_ptr() as usize + tensor.byte_offset() as usize,
            shape: tensor.shape().to_vec(),
            strides: tensor.strides().map(<[i64]>::to_vec),
            type_code: dtype.code.0,
            bits: dtype.bits,
            lanes: dtype.lanes,
            _owner: owner,
        })
    }
}
