//! The thread that takes a group's jobs in order, and makes all calls to the driver for them.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc,
        atomic::Ordering::Acquire,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use paceline::{Result, raw::Handed};

use crate::{
    crossing::Slots,
    driver::{Event, Stream},
    job::{Job, Outcome},
    lock, plan,
    roll_call::{PERIOD, pause},
    runner::Runner,
    team::{Flight, Shared},
};

/// How many of a group's jobs may be on the GPU at a time.
const JOBS_AHEAD: usize = 64;
/// How long a group that closes waits for a stream that is stuck. Then it leaves its memory behind.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub struct Feeder {
    shared: Arc<Shared>,
    stream: Stream,
    slots: Option<Slots>,
    last_mark: u32,
    /// The jobs that the watcher may still hold. It must not be the one to free their events.
    flying: VecDeque<Arc<Job>>,
    forgotten: u64,
}

impl Feeder {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let stream = shared.gpu.new_stream()?;
        Ok(Self {
            shared,
            stream,
            slots: None,
            last_mark: 0,
            flying: VecDeque::new(),
            forgotten: 0,
        })
    }

    pub fn serve(
        mut self,
        jobs: Receiver<Arc<Job>>,
        flights: Sender<Flight>,
        watcher: JoinHandle<Option<JoinHandle<()>>>,
    ) {
        loop {
            let period = if self.flying.is_empty() { Duration::MAX } else { PERIOD };
            match jobs.recv_timeout(period) {
                Ok(job) => self.take(&job, &flights),
                Err(RecvTimeoutError::Timeout) => self.probe(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
            self.forget_landed();
        }
        drop(flights);
        // A thread that panicked has said so already.
        let abort = watcher.join().ok().flatten();
        self.close(abort);
    }

    fn forget_landed(&mut self) {
        let landed = self.shared.landed.load(Acquire);
        self.flying.drain(..(landed - mem::replace(&mut self.forgotten, landed)) as usize);
    }

    fn probe(&self) {
        self.flying.front().inspect(|job| self.shared.probe(job));
    }

    fn wait_for_room(&self) {
        while let Some(earlier) = self.flying.iter().nth_back(JOBS_AHEAD - 1)
            && !earlier.wait_for_verdict(PERIOD)
        {
            self.probe();
        }
    }

    fn take(&mut self, job: &Arc<Job>, flights: &Sender<Flight>) {
        let mut outcome = match job.checked(PERIOD, || self.probe()) {
            Ok(host) => Outcome { host, made: None },
            Err(error) => return job.end(Err(error)),
        };
        let handed = mem::take(&mut outcome.host.handed);
        let Some(first) = handed.first() else { return job.end(Ok(outcome)) };
        self.wait_for_room();
        if let Some(fault) = self.shared.fault.get() {
            return job.end(Err(fault.clone()));
        }
        let suits_nccl = |part: &Handed| plan::suits_nccl(&self.shared.group, &part.operation);
        let wants_nccl = handed.iter().any(suits_nccl);
        let (steps, to_watch) = mpsc::channel();
        let flight =
            Flight { job: job.clone(), seq: first.handover.seq.0, wants_nccl, steps: to_watch };
        self.flying.push_back(job.clone());
        flights.send(flight).expect("the watcher outlives the feeder");
        let Self { shared, stream, slots, last_mark, .. } = self;
        Runner { shared, stream: *stream, job, slots, last_mark, steps, is_gated: false }
            .run(&handed, wants_nccl, outcome);
    }

    fn close(self, abort: Option<JoinHandle<()>>) {
        let gpu = self.shared.gpu;
        let end = Event::new(gpu).and_then(|end| end.record(self.stream).map(|()| end));
        let has_drained = || end.as_ref().map_or(true, |end| end.has_passed().unwrap_or(true));
        let began = Instant::now();
        while !(has_drained() && abort.as_ref().is_none_or(JoinHandle::is_finished)) {
            if began.elapsed() > CLOSING_TIME {
                return mem::forget(self);
            }
            pause(began);
        }
        lock(&self.shared.nccl).take();
        // SAFETY: the stream is ours, and NCCL is done with it.
        unsafe { gpu.destroy(self.stream) };
    }
}
