//! The calls, on slices.
//!
//! A blocking call borrows its slices. A `start_` call owns its buffer until [`Handle::wait`] gives
//! it back, and makes progress in the background.
#![allow(unsafe_code)]

use std::{ops::DerefMut, time::Duration};

use paceline_core::{ArraySpec, Layout, Op, Rank, Scalar};
use paceline_protocol::Operation;

use crate::{
    Array, Communicator, Result,
    communicator::{Destination, Request},
    pending::{Outcome, Pending},
    view::View,
};

/// A call in progress. Dropping it before it is done cancels the call, and the other ranks then
/// see this one as lost.
#[must_use = "dropping the handle cancels the call"]
pub struct Handle<T> {
    // Declared first, so that the call ends before the buffer in `finish` is freed.
    pending: Pending,
    finish: Box<dyn FnOnce(Outcome) -> Result<T> + Send>,
}

impl<T> Handle<T> {
    pub fn done(&self) -> bool {
        self.pending.wait_for(Duration::ZERO)
    }

    pub fn wait(self) -> Result<T> {
        (self.finish)(self.pending.wait()?)
    }
}

/// A slice whose borrow the caller keeps up by other means.
#[derive(Clone, Copy)]
struct Elements<T>(*mut T, usize);

impl<T: Scalar> Elements<T> {
    fn input(slice: &[T]) -> Self {
        Self(slice.as_ptr().cast_mut(), slice.len())
    }

    fn output(slice: &mut [T]) -> Self {
        Self(slice.as_mut_ptr(), slice.len())
    }

    fn view(self) -> View {
        // SAFETY: every request built in this file goes to `run`, which ends the call before the
        // borrows end, or to `detach`, whose handle owns the buffer. Inputs are never written.
        unsafe { View::new(self.0.cast(), Layout::contiguous(self.1 * size_of::<T>())) }
    }
}

fn array_of<T: Scalar>(outcome: Outcome) -> Result<Array<T>> {
    Array::new(outcome.array.expect("a call with a new destination gives an array"))
}

fn message_of<T: Scalar>(outcome: Outcome) -> Result<(Array<T>, u32)> {
    let sender = outcome.sender.unwrap_or_default();
    Ok((array_of(outcome)?, sender.0))
}

impl Communicator {
    /// Replaces `x` with the reduction of all ranks' `x`.
    pub fn allreduce<T: Scalar>(&self, x: &mut [T], op: Op) -> Result<()> {
        let x = Elements::output(x);
        self.run(self.allreduce_request(x, x, op)).map(drop)
    }

    pub fn allreduce_into<T: Scalar>(&self, x: &[T], out: &mut [T], op: Op) -> Result<()> {
        self.run(self.allreduce_request(Elements::input(x), Elements::output(out), op)).map(drop)
    }

    pub fn start_allreduce<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        op: Op,
    ) -> Result<Handle<B>> {
        self.detach_with(x, |x| self.allreduce_request(x, x, op), |x, _| Ok(x))
    }

    /// Fills `x` with the root's.
    pub fn broadcast<T: Scalar>(&self, x: &mut [T], root: u32) -> Result<()> {
        self.run(self.broadcast_request(Elements::output(x), Rank(root))).map(drop)
    }

    pub fn start_broadcast<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        root: u32,
    ) -> Result<Handle<B>> {
        self.detach_with(x, |x| self.broadcast_request(x, Rank(root)), |x, _| Ok(x))
    }

    /// All ranks' `x`, joined in rank order. Their lengths may differ.
    pub fn allgather<T: Scalar>(&self, x: &[T]) -> Result<Array<T>> {
        self.run(self.allgather_request(Elements::input(x))).and_then(array_of)
    }

    pub fn start_allgather<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
    ) -> Result<Handle<Array<T>>> {
        self.detach_with(x, |x| self.allgather_request(x), |_, outcome| array_of(outcome))
    }

    pub fn barrier(&self) -> Result<()> {
        self.run(self.request(Operation::Barrier)).map(drop)
    }

    pub fn start_barrier(&self) -> Result<Handle<()>> {
        self.detach(self.request(Operation::Barrier), |_| Ok(()))
    }

    /// Returns when `x` may be reused, which may be only when it has been received.
    pub fn send<T: Scalar>(&self, x: &[T], dst: u32, tag: i64) -> Result<()> {
        self.run(self.send_request(Elements::input(x), Rank(dst), tag)).map(drop)
    }

    pub fn start_send<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        dst: u32,
        tag: i64,
    ) -> Result<Handle<B>> {
        self.detach_with(x, |x| self.send_request(x, Rank(dst), tag), |x, _| Ok(x))
    }

    /// The next message with this tag from `src` (from any rank if `None`), and its sender.
    pub fn recv<T: Scalar>(&self, src: Option<u32>, tag: i64) -> Result<(Array<T>, u32)> {
        self.run(self.recv_request(src, tag)).and_then(message_of)
    }

    pub fn start_recv<T: Scalar>(
        &self,
        src: Option<u32>,
        tag: i64,
    ) -> Result<Handle<(Array<T>, u32)>> {
        self.detach(self.recv_request(src, tag), message_of)
    }

    /// A communicator of the ranks that give this color, ordered by key (by default the rank) and
    /// then by rank.
    pub fn split(&self, color: Option<i64>, key: Option<i64>) -> Result<Option<Self>> {
        Ok(self.run(self.request(Operation::Split { color, key }))?.communicator)
    }

    /// The world of a newer epoch, waiting for one if need be. It ends all older communicators.
    pub fn regroup(&self) -> Result<Self> {
        Ok(self
            .run(self.request(Operation::Regroup))?
            .communicator
            .expect("a regroup gives a communicator"))
    }

    fn run(&self, request: Request) -> Result<Outcome> {
        self.start(request)?.wait()
    }

    fn detach<R>(
        &self,
        request: Request,
        finish: impl FnOnce(Outcome) -> Result<R> + Send + 'static,
    ) -> Result<Handle<R>> {
        Ok(Handle {
            pending: self.start(Request { background: true, ..request })?,
            finish: Box::new(finish),
        })
    }

    fn detach_with<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static, R: 'static>(
        &self,
        buffer: B,
        request: impl FnOnce(Elements<T>) -> Request,
        finish: fn(B, Outcome) -> Result<R>,
    ) -> Result<Handle<R>> {
        // On the heap, in case the elements are inside the value and would move with it.
        let mut pinned = vec![buffer];
        let request = request(Elements::output(&mut pinned[0]));
        self.detach(request, move |outcome| finish(pinned.remove(0), outcome))
    }

    fn request(&self, operation: Operation) -> Request {
        Request { label: self.label.clone(), timeout: self.timeout, ..Request::new(operation) }
    }

    fn spec<T: Scalar>(&self, x: Elements<T>) -> ArraySpec {
        ArraySpec::new(T::DTYPE, self.shape.as_deref().unwrap_or(&[x.1 as u64]))
    }

    fn allreduce_request<T: Scalar>(&self, x: Elements<T>, out: Elements<T>, op: Op) -> Request {
        let request = self.request(Operation::Allreduce { array: self.spec(x), op });
        Request { input: Some(x.view()), output: Destination::View(out.view()), ..request }
    }

    fn broadcast_request<T: Scalar>(&self, x: Elements<T>, root: Rank) -> Request {
        let request = self.request(Operation::Broadcast { root, array: Some(self.spec(x)) });
        if self.is(root) {
            Request { input: Some(x.view()), ..request }
        } else {
            Request { output: Destination::View(x.view()), ..request }
        }
    }

    fn allgather_request<T: Scalar>(&self, x: Elements<T>) -> Request {
        let request = self.request(Operation::Allgather { array: self.spec(x), out_rows: None });
        Request { input: Some(x.view()), output: Destination::New, ..request }
    }

    fn send_request<T: Scalar>(&self, x: Elements<T>, dst: Rank, tag: i64) -> Request {
        Request {
            input: Some(x.view()),
            ..self.request(Operation::Send { array: self.spec(x), dst, tag })
        }
    }

    fn recv_request(&self, src: Option<u32>, tag: i64) -> Request {
        Request {
            output: Destination::New,
            ..self.request(Operation::Recv { src: src.map(Rank), tag, array: None })
        }
    }
}
