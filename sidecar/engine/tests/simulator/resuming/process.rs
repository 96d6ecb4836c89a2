//! A rank's process. Its program is a future, so that it reads like the Python that it stands for.
//!
//! The program leaves [`Request`]s here, and is polled again whenever one has been answered.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    ops::Range,
    task::Poll,
    time::Duration,
};

use paceline_core::{ArraySpec, DType, Op};
use paceline_protocol::{Fault, GroupId, GroupInfo, Movement, Operation, Reply, Target};
use rand::{RngExt, SeedableRng, rngs::StdRng};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(u64);

pub enum Request {
    Call(GroupId, Box<Operation>, Option<Vec<u8>>),
    Sleep(Duration),
}

pub struct Process {
    pub requests: RefCell<Vec<(Handle, Request)>>,
    pub answers: RefCell<BTreeMap<Handle, Result<Reply, Fault>>>,
    handles: Cell<u64>,
    rng: RefCell<StdRng>,
}

impl Process {
    pub fn new(seed: u64) -> Self {
        let rng = StdRng::seed_from_u64(seed).into();
        Self { requests: RefCell::default(), answers: RefCell::default(), handles: 0.into(), rng }
    }

    pub fn random(&self, range: Range<u64>) -> u64 {
        self.rng.borrow_mut().random_range(range)
    }

    fn request(&self, request: Request) -> Handle {
        let handle = Handle(self.handles.replace(self.handles.get() + 1));
        self.requests.borrow_mut().push((handle, request));
        handle
    }

    pub fn is_done(&self, handle: Handle) -> bool {
        self.answers.borrow().contains_key(&handle)
    }

    pub async fn wait(&self, handle: Handle) -> Result<Reply, Fault> {
        poll_fn(|_| self.answers.borrow_mut().remove(&handle).map_or(Poll::Pending, Poll::Ready))
            .await
    }

    pub async fn sleep(&self, milliseconds: Range<u64>) {
        let time = Duration::from_millis(self.random(milliseconds));
        self.wait(self.request(Request::Sleep(time))).await.expect("sleeping cannot fail");
    }

    /// Makes a call that gives a group.
    pub async fn group(&self, operation: Operation) -> Result<Communicator<'_>, Fault> {
        match self.wait(self.request(Request::Call(GroupId::WORLD, operation.into(), None))).await?
        {
            Reply::Group(place) => Ok(Communicator { process: self, place }),
            other => panic!("{other:?} is no group"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Communicator<'a> {
    pub process: &'a Process,
    pub place: GroupInfo,
}

pub fn bytes(reply: Reply) -> Vec<u8> {
    match reply {
        Reply::Array { data: Some(data), .. } => data.into(),
        Reply::Nothing => Vec::new(),
        other => panic!("{other:?} is no array"),
    }
}

pub fn words(reply: Reply) -> Vec<u64> {
    bytemuck::pod_collect_to_vec(&bytes(reply))
}

fn array_of(words: &[u64]) -> (ArraySpec, Option<Vec<u8>>) {
    let array = ArraySpec::new(DType::Int64, &[words.len() as u64]);
    (array, Some(words.iter().flat_map(|word| word.to_ne_bytes()).collect()))
}

impl Communicator<'_> {
    pub fn rank(&self) -> u64 {
        self.place.rank.0.into()
    }

    pub fn size(&self) -> u64 {
        self.place.size.into()
    }

    pub fn start(&self, operation: Operation, input: Option<Vec<u8>>) -> Handle {
        self.process.request(Request::Call(self.place.id, operation.into(), input))
    }

    pub async fn call(&self, operation: Operation, input: Option<Vec<u8>>) -> Result<Reply, Fault> {
        self.process.wait(self.start(operation, input)).await
    }

    pub async fn barrier(&self) -> Result<(), Fault> {
        self.call(Operation::Barrier, None).await.map(drop)
    }

    pub fn start_least(&self, numbers: &[u64]) -> Handle {
        let (array, input) = array_of(numbers);
        self.start(Operation::Reduce { array, method: Op::Min.into(), to: Target::All }, input)
    }

    pub async fn allgather<const N: usize>(
        &self,
        rows: &[[u64; N]],
    ) -> Result<Vec<[u64; N]>, Fault> {
        let (array, input) = array_of(rows.as_flattened());
        let gather = Operation::Move { how: Movement::Allgather, array: Some(array), out: None };
        Ok(words(self.call(gather, input).await?).as_chunks().0.to_vec())
    }

    pub async fn save(&self, key: &str, words: &[u64]) -> Result<(), Fault> {
        let (array, input) = array_of(words);
        self.call(Operation::Save { key: key.into(), array }, input).await.map(drop)
    }

    pub async fn load(&self, key: &str) -> Result<Vec<u64>, Fault> {
        self.call(Operation::Load { key: key.into(), array: None }, None).await.map(words)
    }
}
