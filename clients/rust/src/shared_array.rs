//! Arrays in memory that is shared with the sidecar.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
};

use paceline_core::Scalar;
use paceline_io::Shared;

use crate::{Error, Result, session::Session};

/// Elements in memory that the sidecar maps too, so that calls on them copy nothing.
#[derive(Debug)]
pub struct SharedArray<T> {
    memory: Shared,
    len: usize,
    session: Weak<Session>,
    element: PhantomData<T>,
}

impl<T: Scalar> SharedArray<T> {
    pub(crate) fn new(session: Option<&Arc<Session>>, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        // SAFETY: only the sidecar gets the memfd. It touches the array only during a call, and
        // the call borrows the array for that time.
        let (memory, memfd) = unsafe { Shared::create(bytes) }.map_err(|error| {
            Error::limit(format!("cannot make {bytes} bytes of shared memory: {error}"))
        })?;
        session.map_or(Ok(()), |session| session.share(&memory, memfd))?;
        Ok(Self {
            memory,
            len,
            session: session.map(Arc::downgrade).unwrap_or_default(),
            element: PhantomData,
        })
    }
}

impl<T: Scalar> Deref for SharedArray<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.memory.read(0, self.len * size_of::<T>()))
    }
}

impl<T: Scalar> DerefMut for SharedArray<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.memory.modify(0, self.len * size_of::<T>()))
    }
}

impl<T> Drop for SharedArray<T> {
    fn drop(&mut self) {
        if let Some(session) = self.session.upgrade() {
            session.unshare(&self.memory);
        }
    }
}
