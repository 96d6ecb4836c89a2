//! Python arguments, checked and turned into requests.

use paceline::{
    DType, Error, Method, Rank,
    raw::{self, ArraySpec, Counts, Destination, Movement, Operand, Operation, Target, View, Work},
};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    arrays::{Arrays, Given},
    errors::raise,
};

/// `op`, `reproducible` and `compress`.
type How = (PyBackedStr, bool, Option<PyBackedStr>);

#[pyclass(module = "paceline._native")]
pub struct Request {
    pub raw: raw::Request,
    pub arrays: Arrays,
    /// The caller may let its CUDA stream wait for the call in its place.
    #[pyo3(set)]
    pub runs_ahead: bool,
}

/// The name that a type's alias stands for.
#[pyfunction]
pub fn type_name(alias: &str) -> PyResult<&'static str> {
    alias.parse().map(DType::name).map_err(raise)
}

/// Returns a value of `compress`, if it is valid.
#[pyfunction]
pub fn compression(name: &str) -> PyResult<&str> {
    Method::parse("sum", false, Some(name)).map(|_| name).map_err(raise)
}

fn rank(name: &str, value: i64, size: u32) -> PyResult<Rank> {
    raw::rank_argument(name, value, size).map_err(raise)
}

fn method((op, reproducible, compress): How) -> PyResult<Method> {
    Method::parse(&op, reproducible, compress.as_deref()).map_err(raise)
}

impl Arrays {
    pub fn request(self, work: impl Into<Work>) -> Request {
        Request { raw: raw::Request::new(work), arrays: self, runs_ahead: false }
    }

    /// Without an output, the result is a new array.
    pub fn one(self, operation: Operation, input: Option<View>, output: Option<View>) -> Request {
        self.request(Work::One {
            operation,
            input,
            output: output.map_or(Destination::New, Destination::View),
        })
    }
}

fn check_out(out: Option<&ArraySpec>, result: Option<&ArraySpec>) -> PyResult<()> {
    match out.zip(result).filter(|(out, result)| out != result) {
        Some((out, result)) => {
            Err(raise(Error::usage(format!("out is {out}, but the result is {result}"))))
        }
        None => Ok(()),
    }
}

fn reduction(
    x: Given<'_>,
    out: Option<Given<'_>>,
    how: How,
    to: Target,
    (rank, size): (u32, u32),
) -> PyResult<Request> {
    let mut arrays = Arrays::default();
    let x = arrays.take(x)?;
    let (out, output) = arrays.take_parts(out)?;
    check_out(out.as_ref(), to.output(&x.spec, Rank(rank), size).as_ref())?;
    Ok(arrays.one(
        Operation::Reduce { array: x.spec, method: method(how)?, to },
        Some(x.view),
        output,
    ))
}

fn movement(
    x: Option<Given<'_>>,
    out: Option<Given<'_>>,
    how: impl FnOnce(Option<&ArraySpec>) -> PyResult<Movement>,
) -> PyResult<Request> {
    let mut arrays = Arrays::default();
    let (array, input) = arrays.take_parts(x)?;
    let (out, output) = arrays.take_parts(out)?;
    Ok(arrays.one(Operation::Move { how: how(array.as_ref())?, array, out }, input, output))
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn allreduce(x: Given<'_>, out: Given<'_>, method: How) -> PyResult<Self> {
        reduction(x, Some(out), method, Target::All, (0, 1))
    }

    /// To a root, or without one to each rank's block. `place` is this rank and the group's size.
    #[staticmethod]
    fn reduce(
        x: Given<'_>,
        out: Option<Given<'_>>,
        method: How,
        root: Option<i64>,
        place: (u32, u32),
    ) -> PyResult<Self> {
        let to = root
            .map(|root| rank("root", root, place.1))
            .transpose()?
            .map_or(Target::Blocks, Target::Root);
        reduction(x, out, method, to, place)
    }

    #[staticmethod]
    fn reduce_many(
        xs: Vec<Given<'_>>,
        outs: Vec<Given<'_>>,
        method: How,
        scatter: bool,
    ) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let xs = arrays.take_all(xs)?;
        let outs = arrays.take_all(outs)?;
        Ok(arrays.request(Work::ReduceMany { method: self::method(method)?, scatter, xs, outs }))
    }

    /// The root gives `x`. A rank that gives neither array gets a new one.
    #[staticmethod]
    fn broadcast(
        x: Option<Given<'_>>,
        out: Option<Given<'_>>,
        root: i64,
        size: u32,
    ) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let (array, input) = arrays.take_parts(x)?;
        let (out, output) = arrays.take_parts(out)?;
        check_out(out.as_ref(), array.as_ref())?;
        let operation =
            Operation::Broadcast { root: rank("root", root, size)?, array: array.or(out) };
        Ok(match (&input, &output) {
            (Some(_), None) => {
                arrays.request(Work::One { operation, input, output: Destination::Nowhere })
            }
            _ => arrays.one(operation, input, output),
        })
    }

    #[staticmethod]
    fn allgather(x: Given<'_>, out: Option<Given<'_>>) -> PyResult<Self> {
        movement(Some(x), out, |_| Ok(Movement::Allgather))
    }

    /// The caller promises that all ranks give arrays of one size.
    #[staticmethod]
    fn allgather_equal(x: Given<'_>, out: Option<Given<'_>>) -> PyResult<Self> {
        let mut request = Self::allgather(x, out)?;
        request.raw.has_equal_parts = true;
        Ok(request)
    }

    #[staticmethod]
    fn allgather_many(xs: Vec<Given<'_>>, outs: Option<Vec<Given<'_>>>) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let xs = arrays.take_all(xs)?;
        let outs = outs.map(|outs| arrays.take_all(outs)).transpose()?;
        Ok(arrays.request(Work::AllgatherMany { xs, outs }))
    }

    #[staticmethod]
    fn gather(x: Given<'_>, out: Option<Given<'_>>, root: i64, size: u32) -> PyResult<Self> {
        movement(Some(x), out, |_| Ok(Movement::Gather { root: rank("root", root, size)? }))
    }

    #[staticmethod]
    fn scatter(
        x: Option<Given<'_>>,
        out: Option<Given<'_>>,
        root: i64,
        size: u32,
    ) -> PyResult<Self> {
        movement(x, out, |_| Ok(Movement::Scatter { root: rank("root", root, size)? }))
    }

    #[staticmethod]
    fn alltoall(x: Given<'_>, out: Option<Given<'_>>, counts: Option<Vec<u64>>) -> PyResult<Self> {
        movement(Some(x), out, |_| Ok(Movement::Alltoall { counts }))
    }

    /// An all-to-all in which the caller also knows how many rows it gets from each rank.
    #[staticmethod]
    fn exchange(
        x: Given<'_>,
        out: Option<Given<'_>>,
        sent: Vec<u64>,
        expected: Vec<u64>,
    ) -> PyResult<Self> {
        movement(Some(x), out, |_| Ok(Movement::Exchange(Counts { sent, expected })))
    }

    #[staticmethod]
    fn redistribute(
        x: Given<'_>,
        out: Option<Given<'_>>,
        from_axis: i64,
        to_axis: i64,
    ) -> PyResult<Self> {
        movement(Some(x), out, |array| {
            Movement::redistribute(from_axis, to_axis, array.expect("x is given")).map_err(raise)
        })
    }

    #[staticmethod]
    fn reshape(x: Given<'_>, out: Option<Given<'_>>, shape: Vec<i64>) -> PyResult<Self> {
        movement(Some(x), out, |_| Ok(Movement::Reshape { shape }))
    }

    #[staticmethod]
    fn barrier() -> Self {
        Arrays::default().request(Operation::Barrier)
    }

    #[staticmethod]
    fn send(x: Given<'_>, dst: i64, tag: i64, size: u32) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let Operand { spec, view } = arrays.take(x)?;
        let operation = Operation::Send { array: spec, dst: rank("dst", dst, size)?, tag };
        Ok(arrays.request(Work::One { operation, input: Some(view), output: Destination::Nowhere }))
    }

    #[staticmethod]
    fn recv(out: Option<Given<'_>>, src: Option<i64>, tag: i64, size: u32) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let src = src.map(|src| rank("src", src, size)).transpose()?;
        let (array, output) = arrays.take_parts(out)?;
        Ok(arrays.one(Operation::Recv { src, tag, array }, None, output))
    }

    #[staticmethod]
    fn sendrecv(
        x: Given<'_>,
        out: Option<Given<'_>>,
        dst: i64,
        src: i64,
        tag: i64,
        size: u32,
    ) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let x = arrays.take(x)?;
        let out = out.map(|out| arrays.take(out)).transpose()?;
        Ok(arrays.request(Work::SendRecv {
            x,
            dst: rank("dst", dst, size)?,
            src: rank("src", src, size)?,
            tag,
            out,
        }))
    }

    #[staticmethod]
    fn split(color: Option<i64>, key: Option<i64>) -> Self {
        Arrays::default().request(Operation::Split { color, key })
    }

    #[staticmethod]
    fn form(ranks: Vec<u32>, token: u64) -> Self {
        let ranks = ranks.into_iter().map(Rank).collect();
        Arrays::default().request(Operation::Form { ranks, token })
    }

    #[staticmethod]
    fn agree(flag: bool) -> Self {
        Arrays::default().request(Operation::Agree { flag })
    }

    #[staticmethod]
    fn save(key: String, x: Given<'_>) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let Operand { spec, view } = arrays.take(x)?;
        let operation = Operation::Save { key, array: spec };
        Ok(arrays.request(Work::One { operation, input: Some(view), output: Destination::Nowhere }))
    }

    #[staticmethod]
    fn load(key: String, out: Option<Given<'_>>) -> PyResult<Self> {
        let mut arrays = Arrays::default();
        let (array, output) = arrays.take_parts(out)?;
        Ok(arrays.one(Operation::Load { key, array }, None, output))
    }

    #[staticmethod]
    fn regroup() -> Self {
        Arrays::default().request(Operation::Regroup)
    }

    /// The GPU that all of its arrays are on, if there is one.
    fn gpu_of_all_arrays(&self) -> Option<u32> {
        let access = self.arrays.access.as_ref().filter(|_| !self.arrays.has_any_on_host);
        access.map(|access| access.gpu().ordinal)
    }

    fn set_residual(&mut self, residual: Given<'_>) -> PyResult<()> {
        self.raw.residual = Some(self.arrays.take(residual)?);
        Ok(())
    }

    fn configure(
        &mut self,
        label: Option<String>,
        timeout: Option<f64>,
        background: bool,
    ) -> PyResult<()> {
        self.raw.timeout = timeout.map(raw::timeout_from_seconds).transpose().map_err(raise)?;
        self.raw.label = label;
        self.raw.background = background;
        Ok(())
    }
}
