//! Python's arrays, on the host or on a GPU, as views.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError, Weak};

use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use paceline::{
    DType,
    raw::{ArraySpec, Element, Layout, Operand, Shape, View},
};
use paceline_gpu::{Access, Allocator, Gpu, Memory, Stream};
use pyo3::{prelude::*, types::PyString};

use crate::errors::raise;

/// A NumPy array or a `DeviceArray`, and its type: a name, or for a type that cannot be reduced a
/// Python literal.
pub type Given<'py> = (Bound<'py, PyAny>, Bound<'py, PyString>);

/// The fields of the Python class `_devices.DeviceArray`.
#[derive(FromPyObject)]
struct DeviceArray {
    address: usize,
    shape: Vec<u64>,
    strides: Vec<isize>,
    itemsize: usize,
    gpu: u32,
    stream: usize,
    is_from_torch: bool,
}

type Tensors = Mutex<Vec<Py<PyAny>>>;

/// Takes memory from torch's cache, and keeps it with the call's arrays.
#[derive(Debug)]
struct TorchAllocator {
    gpu: u32,
    lent: Weak<Tensors>,
}

impl Allocator for TorchAllocator {
    fn allocate(&self, bytes: usize) -> paceline::Result<usize> {
        let allocate = |py: Python<'_>| {
            let made =
                py.import("paceline._devices")?.call_method1("scratch", (self.gpu, bytes))?;
            let (tensor, address): (Py<PyAny>, usize) = made.extract()?;
            let lent = self.lent.upgrade().expect("a call allocates only while it starts");
            lent.lock().unwrap_or_else(PoisonError::into_inner).push(tensor);
            PyResult::Ok(address)
        };
        Python::attach(|py| {
            allocate(py).map_err(|error| paceline::Error::limit(error.value(py).to_string()))
        })
    }
}

/// The arrays of a request.
#[derive(Default)]
pub struct Arrays {
    /// Own the memory that the request's views point to.
    owners: Vec<Py<PyAny>>,
    /// What the call has allocated through torch.
    lent: Option<Arc<Tensors>>,
    pub access: Option<Arc<Access>>,
    pub has_any_on_host: bool,
}

impl Arrays {
    /// The `DeviceArray`s and tensors that own the call's memory.
    pub fn into_owners(mut self) -> Vec<Py<PyAny>> {
        if let Some(lent) = self.lent {
            self.owners.append(&mut lent.lock().unwrap_or_else(PoisonError::into_inner));
        }
        self.owners
    }

    pub fn take(&mut self, (array, name): Given<'_>) -> PyResult<Operand> {
        let name = name.to_str()?;
        let (shape, bytes, view) = self.view(array)?;
        let element = match DType::ALL.iter().find(|dtype| dtype.name() == name) {
            Some(dtype) => Element::Number(*dtype),
            None => Element::Opaque { description: name.into(), bytes: bytes.try_into()? },
        };
        Ok(Operand { spec: ArraySpec { element, shape }, view })
    }

    /// Returns the array's shape, the size of an element, and its view.
    fn view(&mut self, array: Bound<'_, PyAny>) -> PyResult<(Shape, usize, View)> {
        self.owners.push(array.clone().unbind());
        if let Ok(array) = array.cast::<PyUntypedArray>() {
            self.has_any_on_host = true;
            let shape: Shape = array.shape().iter().map(|len| *len as u64).collect();
            let bytes = array.dtype().itemsize();
            let layout = Layout::strided(bytes, &shape, array.strides());
            // SAFETY: the array is a live NumPy array with this layout, and the reference kept
            // above passes to the call's `Pending`. The package checks that outputs are writable,
            // and its users leave arrays alone during a call.
            return Ok((shape, bytes, unsafe {
                View::new((*array.as_array_ptr()).fields.data.cast(), layout)
            }));
        }
        let DeviceArray { address, shape, strides, itemsize, gpu, stream, is_from_torch } =
            array.extract()?;
        let gpu = Gpu::open(gpu).map_err(raise)?;
        let stream = Stream(stream);
        let access = match &self.access {
            Some(access) => access.follow(gpu, stream).map(|()| access),
            None => Access::new(gpu, stream).map(|access| &*self.access.insert(access)),
        };
        let access = access.map_err(raise)?.clone();
        if is_from_torch && stream == access.stream() && self.lent.is_none() {
            let lent = Arc::downgrade(self.lent.insert(Arc::default()));
            access.use_allocator(Box::new(TorchAllocator { gpu: gpu.ordinal, lent }));
        }
        // SAFETY: as above, with the array's library vouching for its description.
        let view =
            unsafe { View::new(address as *mut u8, Layout::strided(itemsize, &shape, &strides)) };
        Ok((shape.into(), itemsize, view.on(access)))
    }

    pub fn take_parts(
        &mut self,
        given: Option<Given<'_>>,
    ) -> PyResult<(Option<ArraySpec>, Option<View>)> {
        let operand = given.map(|given| self.take(given)).transpose()?;
        Ok(operand.map(|operand| (operand.spec, operand.view)).unzip())
    }

    pub fn take_all(&mut self, given: Vec<Given<'_>>) -> PyResult<Vec<Operand>> {
        given.into_iter().map(|given| self.take(given)).collect()
    }
}

/// A result that NCCL has made, until the package has an array of the caller's kind for it.
#[pyclass(frozen, module = "paceline._native")]
pub struct DeviceResult(pub Memory);

#[pymethods]
impl DeviceResult {
    /// `target` has the result's size, and is on the host or on the same GPU.
    fn copy_to(&self, target: Bound<'_, PyAny>) -> PyResult<()> {
        let py = target.py();
        let mut arrays = Arrays::default();
        let gpu = self.0.gpu();
        let (_, _, view) = arrays.view(target)?;
        let access = arrays.access.take().map_or_else(|| Access::new(gpu, gpu.intake), Ok);
        py.detach(|| access?.fill(&view, &self.0)).map_err(raise)
    }
}

fn on_device<T: Send>(
    array: Bound<'_, PyAny>,
    work: impl FnOnce(&Access, &View) -> paceline::Result<T> + Send,
) -> PyResult<T> {
    let py = array.py();
    let mut arrays = Arrays::default();
    let (_, _, view) = arrays.view(array)?;
    let access = arrays
        .access
        .take()
        .ok_or_else(|| raise(paceline::Error::usage("the array is on no GPU")))?;
    py.detach(|| work(&access, &view)).map_err(raise)
}

/// Fills a `DeviceArray` with as many bytes.
#[pyfunction]
pub fn upload(target: Bound<'_, PyAny>, values: Bound<'_, PyArray1<u8>>) -> PyResult<()> {
    let values = values.try_readonly()?;
    let values = values.as_slice()?;
    on_device(target, |access, view| access.upload(view, values))
}

/// The bytes of a `DeviceArray`, in C order.
#[pyfunction]
pub fn download(source: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let py = source.py();
    let read = |access: &Access, view: &View| {
        let mut bytes = vec![0; view.bytes()];
        access.download(view, &mut bytes).map(|()| bytes)
    };
    Ok(PyArray1::from_vec(py, on_device(source, read)?))
}

/// Waits for the work that a `DeviceArray`'s stream has been given.
#[pyfunction]
pub fn wait_for(array: Bound<'_, PyAny>) -> PyResult<()> {
    on_device(array, |access, _| access.wait())
}

/// The stream to name to DLPack's producers.
#[pyfunction]
pub fn intake_stream(gpu: u32) -> PyResult<usize> {
    Gpu::open(gpu).map(|gpu| gpu.intake.0).map_err(raise)
}

#[pyfunction]
pub fn nccl_version() -> PyResult<String> {
    paceline_gpu::nccl_version().map_err(raise)
}
