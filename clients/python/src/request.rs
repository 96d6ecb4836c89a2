//! Python arguments, checked and turned into requests.
#![allow(unsafe_code)]

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use paceline::{
    DType, Error, Op, Rank,
    raw::{self, ArraySpec, Destination, Element, Layout, Operation, View},
};
use pyo3::prelude::*;

use crate::raise;

/// An array and its type: a name, or for a type that cannot be reduced a Python literal.
type Operand<'py> = (Bound<'py, PyUntypedArray>, Bound<'py, pyo3::types::PyString>);

#[pyclass(module = "paceline._native")]
pub struct Request {
    pub raw: raw::Request,
    /// Owns the memory that the request's views point to.
    pub arrays: Vec<Py<PyUntypedArray>>,
}

/// The name that a type's alias stands for.
#[pyfunction]
pub fn type_name(alias: &str) -> PyResult<&'static str> {
    alias.parse().map(DType::name).map_err(|invalid| raise(Error::from(invalid)))
}

fn spec((array, name): &Operand<'_>) -> PyResult<ArraySpec> {
    let name = name.to_str()?;
    let element = match name.parse::<DType>() {
        Ok(dtype) => Element::Number(dtype),
        Err(_) => Element::Opaque {
            description: name.into(),
            bytes: array.dtype().itemsize().try_into()?,
        },
    };
    Ok(ArraySpec { element, shape: array.shape().iter().map(|len| *len as u64).collect() })
}

fn rank(name: &str, value: i64, size: u32) -> PyResult<Rank> {
    Operation::rank_argument(name, value, size).map_err(raise)
}

impl Request {
    fn new(operation: Operation) -> Self {
        Self { raw: raw::Request::new(operation), arrays: Vec::new() }
    }

    fn view(&mut self, (array, _): &Operand<'_>) -> View {
        let shape: Vec<u64> = array.shape().iter().map(|len| *len as u64).collect();
        let layout = Layout::strided(array.dtype().itemsize(), &shape, array.strides());
        self.arrays.push(array.clone().unbind());
        // SAFETY: the array is a live NumPy array with this layout, and the reference kept above
        // passes to the call's `Pending`. The package checks that outputs are writable, and its
        // users leave arrays alone during a call.
        unsafe { View::new((*array.as_array_ptr()).fields.data.cast(), layout) }
    }

    fn reading(mut self, x: Option<&Operand<'_>>) -> Self {
        self.raw.input = x.map(|x| self.view(x));
        self
    }

    /// Writes to `out`, which must be what the operation gives, or else to a new array.
    fn writing(mut self, out: Option<&Operand<'_>>) -> PyResult<Self> {
        self.raw.output = match out {
            None => Destination::New,
            Some(out) => {
                let given = spec(out)?;
                if let Some(result) = self.raw.operation.output().filter(|result| *result != given)
                {
                    return Err(raise(Error::usage(format!(
                        "out is {given}, but the result is {result}"
                    ))));
                }
                Destination::View(self.view(out))
            }
        };
        Ok(self)
    }
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn allreduce(x: Operand<'_>, out: Operand<'_>, op: &str) -> PyResult<Self> {
        let op: Op = op.parse().map_err(|invalid| raise(Error::from(invalid)))?;
        Self::new(Operation::Allreduce { array: spec(&x)?, op })
            .reading(Some(&x))
            .writing(Some(&out))
    }

    /// The root gives `x`. A rank that gives neither array gets a new one.
    #[staticmethod]
    fn broadcast(
        x: Option<Operand<'_>>,
        out: Option<Operand<'_>>,
        root: i64,
        size: u32,
    ) -> PyResult<Self> {
        let array = x.as_ref().or(out.as_ref()).map(spec).transpose()?;
        let request = Self::new(Operation::Broadcast { root: rank("root", root, size)?, array })
            .reading(x.as_ref());
        if x.is_some() && out.is_none() { Ok(request) } else { request.writing(out.as_ref()) }
    }

    #[staticmethod]
    fn allgather(x: Operand<'_>, out: Option<Operand<'_>>) -> PyResult<Self> {
        let out_rows = out.as_ref().map(spec).transpose()?.map(|out| out.rows());
        Self::new(Operation::Allgather { array: spec(&x)?, out_rows })
            .reading(Some(&x))
            .writing(out.as_ref())
    }

    #[staticmethod]
    fn barrier() -> Self {
        Self::new(Operation::Barrier)
    }

    #[staticmethod]
    fn send(x: Operand<'_>, dst: i64, tag: i64, size: u32) -> PyResult<Self> {
        Ok(Self::new(Operation::Send { array: spec(&x)?, dst: rank("dst", dst, size)?, tag })
            .reading(Some(&x)))
    }

    #[staticmethod]
    fn recv(out: Option<Operand<'_>>, src: Option<i64>, tag: i64, size: u32) -> PyResult<Self> {
        let (src, array) = (
            src.map(|src| rank("src", src, size)).transpose()?,
            out.as_ref().map(spec).transpose()?,
        );
        Self::new(Operation::Recv { src, tag, array }).writing(out.as_ref())
    }

    #[staticmethod]
    fn split(color: Option<i64>, key: Option<i64>) -> Self {
        Self::new(Operation::Split { color, key })
    }

    #[staticmethod]
    fn regroup() -> Self {
        Self::new(Operation::Regroup)
    }

    fn configure(
        &mut self,
        label: Option<String>,
        timeout: Option<f64>,
        background: bool,
    ) -> PyResult<()> {
        self.raw.timeout = timeout.map(raw::timeout_from_seconds).transpose().map_err(raise)?;
        (self.raw.label, self.raw.background) = (label, background);
        Ok(())
    }
}
