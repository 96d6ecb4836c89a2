//! The seam for arrays in a GPU's memory. They stream through the window like any others, with the
//! device's copy engine in place of `memcpy`.
#![allow(unsafe_code)]

use std::{any::Any, fmt};

use paceline_protocol::{Handover, Operation};

use crate::{Result, request::Destination, view::View};

/// One call's access to a device.
pub trait Device: fmt::Debug + Send + Sync {
    /// Whether the work that the caller queued before the call is done, or has failed.
    fn is_ready(&self) -> bool;

    /// Starts a copy, after waiting until the device is ready.
    ///
    /// # Safety
    /// Both ranges must be valid, on the device or the host, until [`settle`](Self::settle) returns.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize);

    /// Waits for the copies, and fails if any of the call's has.
    fn settle(&self) -> Result<()>;

    /// Makes the device copy the view, as part of getting ready. The copy lives as long as `self`.
    fn snapshot(&self, view: &View) -> Result<*mut u8>;

    /// Lets the device reach host memory directly, for as long as the result lives.
    ///
    /// # Safety
    /// The memory must outlive the result.
    unsafe fn pin(&self, start: *mut u8, len: usize) -> Box<dyn Any + Send>;
}

/// A collective whose check has passed, and whose data the ranks have agreed to move themselves.
pub struct Handed {
    pub handover: Handover,
    pub operation: Operation,
    pub input: Option<View>,
    pub output: Destination,
}

/// Says whether the caller could move the data of a call, given its input and output.
pub type Offer<'a> = &'a mut dyn FnMut(&Operation, Option<&View>, &Destination) -> bool;
