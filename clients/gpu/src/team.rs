//! A group's two threads, and what they share.
//!
//! The `feeder` puts each job's work on the group's stream. Between the pieces it puts numbered
//! *marks*, which the stream writes to host memory, and *gates*, at which the stream waits for the
//! host. The `watcher` follows the marks, makes the calls between pods, and opens the gates.
//!
//! CUDA does not see that a gate depends on the watcher. Another thread may wait for the whole GPU
//! while it holds the driver's lock, as it does to load a kernel. Hence two rules: the watcher never
//! calls the driver while a gate of its own is shut, and no other stream is made to wait for a job
//! until all of that job's work has been enqueued.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
        mpsc,
    },
    thread::{self, JoinHandle},
};

use paceline::{
    Communicator, Error, Result,
    raw::{GroupInfo, Request},
};

use crate::{
    driver::{Gpu, Stream, Words},
    feeder::Feeder,
    job::Job,
    lock,
    nccl::Comm,
    roll_call::Standing,
    watcher::Watcher,
};

pub struct Shared {
    pub group: GroupInfo,
    pub gpu: &'static Gpu,
    /// Its session never calls the driver.
    pub twin: Communicator,
    pub marks: Marks,
    /// It is taken out to abort it.
    pub nccl: Mutex<Option<Comm>>,
    /// Set by the first job that could use NCCL. Without NCCL it holds a group of the same ranks,
    /// for the jobs that had been offered by then and that cannot be cut into crossings.
    pub without_nccl: OnceLock<Option<Communicator>>,
    /// An error that the feeder has met, and that the watcher is to tell the other ranks.
    pub trouble: OnceLock<Error>,
    /// The first failure, which answers all later calls.
    pub fault: OnceLock<Error>,
    /// How many flights the watcher has dropped.
    pub landed: AtomicU64,
}

/// Two counters: the last mark that the stream has reached, and the last gate that is open.
pub struct Marks(Words);

impl Marks {
    const REACHED: usize = 0;
    const OPEN: usize = 1;

    pub fn put_mark(&self, stream: Stream, mark: u32) -> Result<()> {
        self.0.write_on(stream, Self::REACHED, mark)
    }

    pub fn put_gate(&self, stream: Stream, mark: u32) -> Result<()> {
        self.0.await_on(stream, Self::OPEN, mark)
    }

    pub fn is_reached(&self, mark: u32) -> bool {
        self.has_passed(Self::REACHED, mark)
    }

    pub fn is_open(&self, mark: u32) -> bool {
        self.has_passed(Self::OPEN, mark)
    }

    /// Opens the gates up to the one at this mark.
    pub fn open(&self, mark: u32) {
        self.0.get(Self::OPEN).store(mark, Release);
    }

    fn has_passed(&self, counter: usize, mark: u32) -> bool {
        self.0.get(counter).load(Acquire).wrapping_sub(mark).cast_signed() >= 0
    }
}

/// A job whose check has passed, as the watcher gets it.
pub struct Flight {
    pub job: Arc<Job>,
    pub seq: u64,
    pub wants_nccl: bool,
    /// Each mark is announced here before its gate is enqueued.
    pub steps: mpsc::Receiver<(u32, Step)>,
}

/// What follows once the stream has reached a mark.
pub enum Step {
    Stand(Standing),
    /// A call between pods, of the column if NCCL has a part in it. Then the mark's gate opens.
    Cross {
        request: Box<Request>,
        is_of_column: bool,
    },
    /// The mark's gate opens once the job has its verdict.
    End,
}

type Sender = mpsc::Sender<Arc<Job>>;

pub struct Team {
    /// `None` if the team could not be started, and then no call is offered.
    running: Option<(Arc<Shared>, Mutex<Sender>, JoinHandle<()>)>,
    process: u32,
}

pub struct Queue<'a> {
    shared: &'a Shared,
    sender: MutexGuard<'a, Sender>,
}

impl Team {
    pub fn new(comm: &Communicator, gpu: &'static Gpu) -> Self {
        Self { running: Self::start(comm, gpu), process: std::process::id() }
    }

    fn start(
        comm: &Communicator,
        gpu: &'static Gpu,
    ) -> Option<(Arc<Shared>, Mutex<Sender>, JoinHandle<()>)> {
        let shared = Arc::new(Shared {
            group: *comm.info(),
            gpu,
            twin: comm.twin_aside().ok()?,
            marks: Marks(Words::new(gpu).ok()?),
            nccl: Mutex::new(None),
            without_nccl: OnceLock::new(),
            trouble: OnceLock::new(),
            fault: OnceLock::new(),
            landed: AtomicU64::new(0),
        });
        let (sender, jobs) = mpsc::channel();
        let (flights, to_watch) = mpsc::channel();
        let named = |name: &str| thread::Builder::new().name(name.into());
        let watcher = Watcher::new(shared.clone(), comm.twin());
        let watcher = named("paceline-watch").spawn(|| watcher.serve(to_watch)).ok()?;
        let feeder = Feeder::new(shared.clone()).ok()?;
        let feeder = named("paceline-feed").spawn(|| feeder.serve(jobs, flights, watcher));
        Some((shared, sender.into(), feeder.ok()?))
    }

    /// Calls from several threads must reach the team in the order in which the sidecar counts
    /// them, so the queue is held while a call starts.
    pub fn queue(&self, gpu: &Gpu) -> Option<Queue<'_>> {
        let (shared, sender, _) = self.running.as_ref()?;
        (shared.gpu.ordinal == gpu.ordinal).then(|| Queue { shared, sender: lock(sender) })
    }
}

impl Shared {
    /// A GPU that has failed writes no more marks, and only the driver can say why.
    pub fn probe(&self, job: &Job) {
        if let Err(error) = job.terms.access.ready.has_passed() {
            self.trouble.get_or_init(|| error);
        }
    }

    pub fn may_have_nccl(&self) -> bool {
        self.without_nccl.get().is_none_or(Option::is_none)
    }
}

impl Queue<'_> {
    pub fn may_have_nccl(&self) -> bool {
        self.shared.may_have_nccl()
    }

    pub fn push(self, job: &Arc<Job>) {
        if self.sender.send(job.clone()).is_err() {
            job.end(Err(Error::usage("the thread for the group's GPU has stopped")));
        }
    }
}

impl Drop for Team {
    /// Waits for the threads, which must not be inside NCCL when the process unloads CUDA.
    fn drop(&mut self) {
        let Some(running) = self.running.take() else { return };
        if self.process != std::process::id() {
            return std::mem::forget(running);
        }
        let (_shared, sender, feeder) = running;
        drop(sender);
        // A thread that panicked has said so already.
        let _ = feeder.join();
    }
}
