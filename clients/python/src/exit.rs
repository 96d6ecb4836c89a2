//! Changes the exit status, which Python's own exit handlers can neither see nor set.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use pyo3::prelude::*;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn exit(status: c_int) -> !;
}

/// Turns an exit status of 0 into 1, once Python has shut down and flushed its files.
#[pyfunction]
pub fn fail_at_exit() {
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        if status == 0 {
            // SAFETY: glibc lets a handler call `exit`. It runs the remaining handlers, and ends
            // the process with the last status that it was given.
            unsafe { exit(1) }
        }
    }
    // SAFETY: Python never unloads an extension, so the handler outlives the process.
    unsafe { on_exit(handler, ptr::null_mut()) };
}
