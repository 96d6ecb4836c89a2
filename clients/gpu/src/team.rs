//! A group's thread, which runs the calls that the sidecar hands back, one at a time and in order.
#![allow(unsafe_code)]

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use paceline::{
    Communicator, Error, ErrorKind, RankSet, Result,
    raw::{GroupInfo, Handed},
};

use crate::{
    driver::{Event, Gpu, Stream},
    job::{Job, Outcome},
    plan::Place,
    roll_call::{Attempt, Failure, RollCall, Standing},
    runner::{Resources, Runner},
    setup::{self, Links},
};

type Sender = mpsc::Sender<Arc<Job>>;

pub struct Team {
    gpu: &'static Gpu,
    /// `None` if no thread could be started, and then no call is offered.
    thread: Option<(Mutex<Sender>, JoinHandle<()>)>,
    process: u32,
}

pub struct Queue<'a>(Option<MutexGuard<'a, Sender>>);

impl Team {
    pub fn new(comm: &Communicator, gpu: &'static Gpu) -> Self {
        let group = *comm.info();
        let twin = comm.twin();
        let (sender, jobs) = mpsc::channel::<Arc<Job>>();
        let thread = thread::Builder::new().name("paceline-nccl".into()).spawn(move || {
            let mut worker = Worker { group, twin, gpu, links: None, stream: None, fault: None };
            for job in jobs {
                job.end(worker.run(&job));
                worker.links.take_if(|_| worker.fault.is_some());
            }
        });
        Self {
            gpu,
            thread: thread.ok().map(|thread| (sender.into(), thread)),
            process: std::process::id(),
        }
    }

    pub fn serves(&self, gpu: &Gpu) -> bool {
        self.thread.is_some() && self.gpu.ordinal == gpu.ordinal
    }

    pub fn queue(&self) -> Queue<'_> {
        Queue(
            self.thread
                .as_ref()
                .map(|(sender, _)| sender.lock().unwrap_or_else(PoisonError::into_inner)),
        )
    }
}

impl Queue<'_> {
    pub fn push(self, job: &Arc<Job>) {
        if self.0.is_none_or(|sender| sender.send(job.clone()).is_err()) {
            job.end(Err(Error::usage("the group's NCCL thread has stopped")));
        }
    }
}

impl Drop for Team {
    /// Waits for the thread, which must not be inside NCCL when the process unloads CUDA.
    fn drop(&mut self) {
        let Some((sender, thread)) = self.thread.take() else { return };
        if self.process != std::process::id() {
            return std::mem::forget((sender, thread));
        }
        drop(sender);
        if thread.thread().id() != thread::current().id() {
            // A thread that panicked has said so already.
            let _ = thread.join();
        }
    }
}

struct Worker {
    group: GroupInfo,
    twin: Communicator,
    gpu: &'static Gpu,
    links: Option<Links>,
    stream: Option<Stream>,
    /// The first failure, which answers all later calls.
    fault: Option<Error>,
}

impl Worker {
    fn run(&mut self, job: &Job) -> Result<Outcome> {
        let mut outcome = Outcome { host: job.checked()?, made: None };
        for handed in std::mem::take(&mut outcome.host.handed) {
            if let Some(fault) = &self.fault {
                return Err(fault.clone());
            }
            let mut resources = Resources::default();
            let mut roll = RollCall::new(&self.twin, job, handed.handover.seq.0);
            match self
                .carry_out(job, &handed, &mut roll, &mut resources)
                .and_then(|()| roll.finish())
            {
                Ok(()) => outcome.made = resources.made,
                Err(failure) => return Err(self.fail(job, roll.trace_back(failure), resources)),
            }
        }
        Ok(outcome)
    }

    fn fail(&mut self, job: &Job, failure: Failure, mut resources: Resources) -> Error {
        let error = match failure {
            Failure::Common(error) => error,
            // A call of the column has failed, so the sidecars know of the failure already.
            Failure::Own(error) if !error.ranks.is_empty() || error.kind == ErrorKind::Stall => {
                error
            }
            Failure::Own(error) => {
                let what = format!("failed in {}: {error}", job.name);
                let rank = self.twin.info().world_rank;
                let detail = format!("rank {rank} {what}");
                self.twin.give_up(what);
                Error { detail, ranks: RankSet::of(rank), ..error }
            }
        };
        // Ranks learn of a stall at different times. The sidecars must know of it before this one
        // cancels its calls or closes its column, or they would blame that for what follows.
        if error.kind == ErrorKind::Stall {
            let column = self.links.as_ref().map(|links| links.column.info());
            for group in [self.twin.info(), &self.group].into_iter().chain(column) {
                self.twin.declare_stall(group, &error);
            }
        }
        // An abort can wait for the whole device, so a rank whose own stream is stuck, and which
        // has therefore begun nothing, gets its error first.
        if resources.is_in_use {
            // Once the crossings are cancelled and NCCL is aborted, nothing on our stream waits.
            resources.crossings.clear();
            self.links = None;
            let _ = self.stream.map(|stream| self.gpu.synchronize(stream));
        }
        self.fault.insert(error).clone()
    }

    fn carry_out(
        &mut self,
        job: &Job,
        handed: &Handed,
        roll: &mut RollCall,
        own: &mut Resources,
    ) -> Attempt {
        let stream = match self.stream {
            Some(stream) => stream,
            None => *self.stream.insert(self.gpu.new_stream()?),
        };
        let has_turn = || Ok(job.is_first());
        let links = match &self.links {
            Some(links) => roll.until(Standing::BehindAnotherGroup, has_turn).map(|()| links)?,
            None => {
                // The set-up makes calls of the twin, which must come at the same place on all
                // ranks.
                roll.meet(Standing::BehindAnotherGroup, has_turn)?;
                let links = &*self.links.insert(setup::connect(self.gpu, roll)?);
                roll.until(Standing::SettingUp, || links.nccl.is_idle()).map(|()| links)?
            }
        };
        // The stream never waits for the caller's, so it can always be drained.
        roll.until(Standing::BehindItsStream, || job.access.poll())?;
        own.is_in_use = true;
        let runner = Runner { gpu: self.gpu, links, stream, mark: Event::new(self.gpu)? };
        runner.run(Place::new(self.twin.info()), handed, roll, own)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.links = None;
        if let Some(stream) = self.stream {
            // SAFETY: the stream is ours, and NCCL is done with it.
            unsafe { self.gpu.destroy(stream) };
        }
    }
}
