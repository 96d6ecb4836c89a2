//! The calls, on slices.
//!
//! A blocking call borrows its slices. A `start_` call owns its buffer until [`Handle::wait`] gives
//! it back, and makes progress in the background.
#![allow(unsafe_code)]

use std::{ops::DerefMut, time::Duration};

use paceline_core::{ArraySpec, Layout, Method, Rank, Scalar};
use paceline_protocol::{Agreement, Movement, Operation, Target};

use crate::{
    Result,
    buffer::Array,
    communicator::Communicator,
    pending::{Outcome, Pending},
    request::{Destination, Operand, Request, Work},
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

/// A slice without its lifetime. The caller keeps it borrowed until the call has ended.
#[derive(Clone, Copy)]
struct Elements<T>(*mut T, usize);

impl<T: Scalar> Elements<T> {
    fn input(slice: &[T]) -> Self {
        Self(slice.as_ptr().cast_mut(), slice.len())
    }

    fn output(slice: &mut [T]) -> Self {
        Self(slice.as_mut_ptr(), slice.len())
    }

    fn flat(self) -> Operand {
        Operand { spec: ArraySpec::new(T::DTYPE, &[self.1 as u64]), view: self.view() }
    }

    fn view(self) -> View {
        // SAFETY: every request built in this file goes to `run`, which ends the call before the
        // borrows end, or to `detach`, whose handle owns the buffer. Inputs are never written.
        unsafe { View::new(self.0.cast(), Layout::contiguous(self.1 * size_of::<T>())) }
    }
}

fn array_of<T: Scalar>(outcome: Outcome) -> Result<Array<T>> {
    Ok(array_if_any(outcome)?.expect("a call with a new destination gives an array"))
}

fn array_if_any<T: Scalar>(mut outcome: Outcome) -> Result<Option<Array<T>>> {
    outcome.arrays.pop().map(Array::new).transpose()
}

fn message_of<T: Scalar>(outcome: Outcome) -> Result<(Array<T>, u32)> {
    let sender = outcome.sender.unwrap_or_default();
    Ok((array_of(outcome)?, sender.0))
}

impl Communicator {
    /// Replaces `x` with the reduction of all ranks' `x`.
    pub fn allreduce<T: Scalar>(&self, x: &mut [T], op: impl Into<Method>) -> Result<()> {
        let x = Elements::output(x);
        self.run(self.allreduce_request(x, x, op)).map(drop)
    }

    pub fn allreduce_into<T: Scalar>(
        &self,
        x: &[T],
        out: &mut [T],
        op: impl Into<Method>,
    ) -> Result<()> {
        self.run(self.allreduce_request(Elements::input(x), Elements::output(out), op)).map(drop)
    }

    pub fn start_allreduce<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        op: impl Into<Method>,
    ) -> Result<Handle<B>> {
        self.detach_with(x, |x| self.allreduce_request(x, x, op), |x, _| Ok(x))
    }

    /// The reduction at the root, and `None` elsewhere.
    pub fn reduce<T: Scalar>(
        &self,
        x: &[T],
        op: impl Into<Method>,
        root: u32,
    ) -> Result<Option<Array<T>>> {
        self.run(self.reduce_request(
            Elements::input(x),
            op,
            Target::Root(Rank(root)),
            Destination::New,
        ))
        .and_then(array_if_any)
    }

    /// This rank's block of the reduction, cut on axis 0 as `numpy.array_split` cuts.
    pub fn reduce_scatter<T: Scalar>(&self, x: &[T], op: impl Into<Method>) -> Result<Array<T>> {
        self.run(self.reduce_request(Elements::input(x), op, Target::Blocks, Destination::New))
            .and_then(array_of)
    }

    pub fn start_reduce_scatter<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        op: impl Into<Method>,
    ) -> Result<Handle<Array<T>>> {
        self.detach_with(
            x,
            |x| self.reduce_request(x, op, Target::Blocks, Destination::New),
            |_, outcome| array_of(outcome),
        )
    }

    /// As [`allreduce`](Self::allreduce) on each slice, in one exchange.
    pub fn allreduce_many<T: Scalar>(
        &self,
        xs: &mut [&mut [T]],
        op: impl Into<Method>,
    ) -> Result<()> {
        let xs: Vec<_> = xs.iter_mut().map(|x| Elements::output(x).flat()).collect();
        self.run(self.request(Work::ReduceMany {
            method: op.into(),
            scatter: false,
            outs: xs.clone(),
            xs,
        }))
        .map(drop)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter) on each slice, in one exchange.
    pub fn reduce_scatter_many<T: Scalar>(
        &self,
        xs: &[&[T]],
        op: impl Into<Method>,
    ) -> Result<Vec<Vec<T>>> {
        let block = |x: &&[T]| {
            vec![
                T::zeroed();
                Target::Blocks.rows(x.len() as u64, Rank(self.rank()), self.size()).count()
            ]
        };
        let mut blocks: Vec<_> = xs.iter().map(block).collect();
        let outs = blocks.iter_mut().map(|block| Elements::output(block).flat()).collect();
        let xs = xs.iter().map(|x| Elements::input(x).flat()).collect();
        self.run(self.request(Work::ReduceMany { method: op.into(), scatter: true, xs, outs }))?;
        Ok(blocks)
    }

    /// As [`allgather`](Self::allgather) on each slice, in one exchange.
    pub fn allgather_many<T: Scalar>(&self, xs: &[&[T]]) -> Result<Vec<Array<T>>> {
        let xs = xs.iter().map(|x| Elements::input(x).flat()).collect();
        self.run(self.request(Work::AllgatherMany { xs, outs: None }))?
            .arrays
            .into_iter()
            .map(Array::new)
            .collect()
    }

    /// All ranks' `x`, joined in rank order, at the root; `None` elsewhere.
    pub fn gather<T: Scalar>(&self, x: &[T], root: u32) -> Result<Option<Array<T>>> {
        self.run(self.move_request(Movement::Gather { root: Rank(root) }, Some(Elements::input(x))))
            .and_then(array_if_any)
    }

    /// This rank's block of the root's `x`. Other ranks pass `None`.
    pub fn scatter<T: Scalar>(&self, x: Option<&[T]>, root: u32) -> Result<Array<T>> {
        self.run(self.move_request(Movement::Scatter { root: Rank(root) }, x.map(Elements::input)))
            .and_then(array_of)
    }

    /// Sends `counts[i]` rows to rank i, or else equal parts. Returns the rows received.
    pub fn alltoall<T: Scalar>(&self, x: &[T], counts: Option<&[u64]>) -> Result<Array<T>> {
        self.run(self.move_request(
            Movement::Alltoall { counts: counts.map(Vec::from) },
            Some(Elements::input(x)),
        ))
        .and_then(array_of)
    }

    pub fn start_alltoall<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
        counts: Option<&[u64]>,
    ) -> Result<Handle<Array<T>>> {
        let how = Movement::Alltoall { counts: counts.map(Vec::from) };
        self.detach_with(x, |x| self.move_request(how, Some(x)), |_, outcome| array_of(outcome))
    }

    /// An array that is sharded on one axis, as blocks of another. Give the shard's shape with
    /// [`with_shape`](Self::with_shape).
    pub fn redistribute<T: Scalar>(
        &self,
        x: &[T],
        from_axis: usize,
        to_axis: usize,
    ) -> Result<Array<T>> {
        self.run(
            self.move_request(
                Movement::Redistribute { from_axis, to_axis },
                Some(Elements::input(x)),
            ),
        )
        .and_then(array_of)
    }

    /// An array that is sharded on axis 0, as blocks of the global `shape`. One length may be -1.
    pub fn reshape<T: Scalar>(&self, x: &[T], shape: &[i64]) -> Result<Array<T>> {
        self.run(
            self.move_request(Movement::Reshape { shape: shape.into() }, Some(Elements::input(x))),
        )
        .and_then(array_of)
    }

    /// Sends `x` to `dst` and receives from `src` at once.
    pub fn sendrecv<T: Scalar>(&self, x: &[T], dst: u32, src: u32, tag: i64) -> Result<Array<T>> {
        let x = self.operand(Elements::input(x));
        self.run(self.request(Work::SendRecv { x, dst: Rank(dst), src: Rank(src), tag, out: None }))
            .and_then(array_of)
    }

    /// Sends `x` to `dst`, and replaces it with what `src` sends.
    pub fn sendrecv_in_place<T: Scalar>(
        &self,
        x: &mut [T],
        dst: u32,
        src: u32,
        tag: i64,
    ) -> Result<()> {
        let x = self.operand(Elements::output(x));
        self.run(self.request(Work::SendRecv {
            out: Some(x.clone()),
            x,
            dst: Rank(dst),
            src: Rank(src),
            tag,
        }))
        .map(drop)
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
        self.run(self.move_request(Movement::Allgather, Some(Elements::input(x))))
            .and_then(array_of)
    }

    pub fn start_allgather<T: Scalar, B: DerefMut<Target = [T]> + Send + 'static>(
        &self,
        x: B,
    ) -> Result<Handle<Array<T>>> {
        self.detach_with(
            x,
            |x| self.move_request(Movement::Allgather, Some(x)),
            |_, outcome| array_of(outcome),
        )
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

    /// Returns whether every rank passed true, and how many pods wait for a regroup. All ranks that
    /// get an answer get the same one.
    pub fn agree(&self, flag: bool) -> Result<Agreement> {
        let outcome = self.run(self.request(Operation::Agree { flag }))?;
        Ok(outcome.agreement.expect("an agree gives an agreement"))
    }

    /// Keeps a copy of `x` in the sidecar, for this pod and local rank. It outlives this process.
    pub fn save<T: Scalar>(&self, key: &str, x: &[T]) -> Result<()> {
        let Operand { spec, view } = self.operand(Elements::input(x));
        let operation = Operation::Save { key: key.into(), array: spec };
        self.run(self.request(Work::One {
            operation,
            input: Some(view),
            output: Destination::Nowhere,
        }))
        .map(drop)
    }

    pub fn load<T: Scalar>(&self, key: &str) -> Result<Option<Array<T>>> {
        let operation = Operation::Load { key: key.into(), array: None };
        self.run(self.request(Work::One { operation, input: None, output: Destination::New }))
            .and_then(array_if_any)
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
        // The buffer goes on the heap, since its elements may be inside it and would move with it.
        let mut pinned = vec![buffer];
        let request = request(Elements::output(&mut pinned[0]));
        self.detach(request, move |outcome| finish(pinned.remove(0), outcome))
    }

    fn request(&self, work: impl Into<Work>) -> Request {
        Request { label: self.label.clone(), timeout: self.timeout, ..Request::new(work) }
    }

    fn operand<T: Scalar>(&self, x: Elements<T>) -> Operand {
        let Operand { spec, view } = x.flat();
        Operand {
            spec: self.shape.as_ref().map_or(spec, |shape| ArraySpec::new(T::DTYPE, shape)),
            view,
        }
    }

    fn reduce_request<T: Scalar>(
        &self,
        x: Elements<T>,
        op: impl Into<Method>,
        to: Target,
        output: Destination,
    ) -> Request {
        let Operand { spec, view } = self.operand(x);
        self.request(Work::One {
            operation: Operation::Reduce { array: spec, method: op.into(), to },
            input: Some(view),
            output,
        })
    }

    fn allreduce_request<T: Scalar>(
        &self,
        x: Elements<T>,
        out: Elements<T>,
        op: impl Into<Method>,
    ) -> Request {
        self.reduce_request(x, op, Target::All, Destination::View(out.view()))
    }

    fn broadcast_request<T: Scalar>(&self, x: Elements<T>, root: Rank) -> Request {
        let Operand { spec, view } = self.operand(x);
        let (input, output) = if root.0 == self.rank() {
            (Some(view), Destination::Nowhere)
        } else {
            (None, Destination::View(view))
        };
        self.request(Work::One {
            operation: Operation::Broadcast { root, array: Some(spec) },
            input,
            output,
        })
    }

    fn move_request<T: Scalar>(&self, how: Movement, x: Option<Elements<T>>) -> Request {
        let (array, input) = x.map(|x| self.operand(x)).map(|x| (x.spec, x.view)).unzip();
        self.request(Work::One {
            operation: Operation::Move { how, array, out: None },
            input,
            output: Destination::New,
        })
    }

    fn send_request<T: Scalar>(&self, x: Elements<T>, dst: Rank, tag: i64) -> Request {
        let Operand { spec, view } = self.operand(x);
        self.request(Work::One {
            operation: Operation::Send { array: spec, dst, tag },
            input: Some(view),
            output: Destination::Nowhere,
        })
    }

    fn recv_request(&self, src: Option<u32>, tag: i64) -> Request {
        self.request(Work::One {
            operation: Operation::Recv { src: src.map(Rank), tag, array: None },
            input: None,
            output: Destination::New,
        })
    }
}
