//! Results that the library makes, since their size is learned late.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use paceline_core::{ArraySpec, Layout, Scalar};

use crate::{Error, Result, view::View};

/// A result of any type.
#[derive(Debug)]
pub struct OwnedArray {
    pub spec: ArraySpec,
    /// The bytes in C order, aligned for every element type and padded to a whole word.
    pub words: Vec<u64>,
}

impl OwnedArray {
    pub(crate) fn zeroed(spec: ArraySpec) -> Result<Self> {
        match bytemuck::try_zeroed_vec(spec.bytes().div_ceil(8) as usize) {
            Ok(words) => Ok(Self { spec, words }),
            Err(()) => Err(Error::limit(format!("there is no memory for the result, {spec}"))),
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.spec.bytes() as usize]
    }

    /// # Safety
    /// The view must not be used once the array has been dropped or handed out.
    pub(crate) unsafe fn view(&mut self) -> View {
        let bytes = self.bytes_mut();
        // SAFETY: the words are on the heap, so moving the array leaves them where they are.
        unsafe { View::new(bytes.as_mut_ptr(), Layout::contiguous(bytes.len())) }
    }
}

/// A result, which dereferences to its elements in C order.
#[derive(Debug)]
pub struct Array<T>(OwnedArray, PhantomData<T>);

impl<T: Scalar> Array<T> {
    pub(crate) fn new(array: OwnedArray) -> Result<Self> {
        if array.spec.element != T::DTYPE.into() {
            return Err(Error::usage(format!("received {}, not {}", array.spec, T::DTYPE)));
        }
        Ok(Self(array, PhantomData))
    }

    pub fn shape(&self) -> &[u64] {
        &self.0.spec.shape
    }
}

impl<T: Scalar> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(
            &bytemuck::cast_slice::<_, u8>(&self.0.words)[..self.0.spec.bytes() as usize],
        )
    }
}

impl<T: Scalar> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.0.bytes_mut())
    }
}
