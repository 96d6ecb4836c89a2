//! Interrupts the main thread when a call that it has run ahead of fails.
//!
//! That thread may be waiting for the GPU, as in `loss.item()`, and would next use what the failed
//! call has left. Python runs a pending call as soon as the thread is back in the interpreter, and
//! raises that call's exception there.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use pyo3::{ffi, prelude::*};

/// Python's queue of pending calls is short, and one call finds all failures.
static IS_QUEUED: AtomicBool = AtomicBool::new(false);

pub fn raise() {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        IS_QUEUED.store(false, SeqCst);
        let check = |py: Python<'_>| {
            // An import would use the interrupted frame's builtins, which `eval` may have emptied.
            // SAFETY: the thread is attached, and the interpreter keeps its modules in this object.
            let modules = unsafe { Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()) };
            let checked =
                modules.get_item("paceline._ahead").and_then(|it| it.call_method0("interrupt"));
            match checked.and_then(|again| again.is_truthy()) {
                Ok(again) => {
                    again.then(raise);
                    0
                }
                Err(error) => {
                    error.restore(py);
                    -1
                }
            }
        };
        Python::try_attach(check).unwrap_or(0)
    }
    // SAFETY: both functions may be called from any thread, without the GIL.
    unsafe {
        if ffi::Py_IsInitialized() != 0
            && !IS_QUEUED.swap(true, SeqCst)
            && ffi::Py_AddPendingCall(Some(on_main_thread), null_mut()) != 0
        {
            IS_QUEUED.store(false, SeqCst);
        }
    }
}
