//! The thread that follows a group's stream, makes its calls between pods, and gives each job its
//! verdict. Apart from the set-up, nothing here may call the driver; `team` says why.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Release, mpsc::Receiver},
    thread::{self, JoinHandle},
    time::Duration,
};

use paceline::{Communicator, Error, ErrorKind, RankSet, Result, raw};

use crate::{
    job::Job,
    lock,
    roll_call::{Attempt, Failure, RollCall, Standing},
    setup,
    team::{Flight, Shared, Step},
};

pub struct Watcher {
    shared: Arc<Shared>,
    /// The twin, in the session that can copy to and from the GPU.
    twin_with_gpu: Communicator,
    /// The groups for crossings without NCCL and with it: all ranks, and this rank's column.
    crossers: [Option<Communicator>; 2],
    abort: Option<JoinHandle<()>>,
}

/// How far a flight has come.
#[derive(Default)]
struct Progress {
    /// Announced, and not yet reached.
    steps: VecDeque<(u32, Step)>,
    crossings: VecDeque<(u32, raw::Pending)>,
    last_announced: Option<u32>,
    is_at_end: bool,
}

impl Watcher {
    pub fn new(shared: Arc<Shared>, twin_with_gpu: Communicator) -> Self {
        Self { shared, twin_with_gpu, crossers: [None, None], abort: None }
    }

    /// Returns the thread that aborts NCCL, if there is one.
    pub fn serve(mut self, flights: Receiver<Flight>) -> Option<JoinHandle<()>> {
        for flight in flights {
            let mut progress = Progress::default();
            let verdict = match self.shared.fault.get() {
                Some(fault) => Err(fault.clone()),
                None => self.watch(&flight, &mut progress),
            };
            progress.crossings.clear();
            let has_failed = verdict.is_err();
            flight.job.decide(verdict);
            if has_failed {
                self.abort_nccl();
            }
            // After a failure the stream runs through the rest of the job, with whatever data.
            let marks = flight.steps.iter().map(|(mark, _)| mark);
            for mark in progress.last_announced.into_iter().chain(marks) {
                self.shared.marks.open(mark);
            }
            drop(flight);
            self.shared.landed.fetch_add(1, Release);
        }
        self.abort
    }

    fn watch(&mut self, flight: &Flight, progress: &mut Progress) -> Result<()> {
        let mut roll = RollCall::new(&self.shared.twin, &flight.job, flight.seq);
        let followed = self
            .set_up(flight, &mut roll)
            .and_then(|()| self.follow(flight, &mut roll, progress))
            .and_then(|()| roll.finish());
        followed.map_err(|failure| self.fail(&flight.job, roll.trace_back(failure)))
    }

    /// The set-up makes calls of the twin, so it comes at the same place on all ranks.
    fn set_up(&mut self, flight: &Flight, roll: &mut RollCall) -> Attempt {
        let shared = &*self.shared;
        if self.crossers[0].is_none() {
            self.crossers[0] = Some(setup::split(&shared.twin, 0, roll)?);
        }
        if !flight.wants_nccl || shared.without_nccl.get().is_some() {
            return Ok(());
        }
        let turn = flight.job.terms.turn;
        roll.meet(Standing::BehindAnotherGroup, || Ok(turn.is_none_or(|turn| turn.is_first())))?;
        let spare = match setup::connect(shared.gpu, roll)? {
            Some((nccl, column)) => {
                self.crossers[1] = Some(column);
                *lock(&shared.nccl) = Some(nccl);
                let is_idle =
                    || lock(&shared.nccl).as_ref().map_or(Ok(true), |nccl| nccl.is_idle());
                roll.until(Standing::SettingUp, || shared.gpu.with(is_idle)).map(|()| None)?
            }
            None => Some(setup::split(&self.twin_with_gpu, 0, roll)?),
        };
        shared.without_nccl.get_or_init(|| spare);
        Ok(())
    }

    fn follow(&self, flight: &Flight, roll: &mut RollCall, progress: &mut Progress) -> Attempt {
        let has_turn = flight.job.terms.turn.is_some();
        let mut standing = if has_turn { Standing::BehindAnotherGroup } else { Standing::Running };
        while !progress.is_at_end {
            roll.until(standing, || self.advance(flight, progress, &mut standing))?;
        }
        Ok(self.check_health()?)
    }

    /// Returns false if there was nothing to do.
    fn advance(
        &self,
        flight: &Flight,
        progress: &mut Progress,
        standing: &mut Standing,
    ) -> Result<bool> {
        self.check_health()?;
        for (mark, step) in flight.steps.try_iter() {
            progress.last_announced = Some(mark);
            progress.steps.push_back((mark, step));
        }
        let marks = &self.shared.marks;
        if let Some((mark, step)) = progress.steps.pop_front_if(|(mark, _)| marks.is_reached(*mark))
        {
            match step {
                Step::Stand(new) => *standing = new,
                Step::Cross { request, is_of_column } => {
                    let group = self.crossers[usize::from(is_of_column)].as_ref();
                    let call = group.expect("the set-up comes first").start(*request)?;
                    progress.crossings.push_back((mark, call));
                }
                Step::End => progress.is_at_end = true,
            }
            return Ok(true);
        }
        let ended = progress.crossings.pop_front_if(|(_, call)| call.wait_for(Duration::ZERO));
        let Some((mark, call)) = ended else { return Ok(false) };
        call.wait()?;
        marks.open(mark);
        Ok(true)
    }

    fn check_health(&self) -> Result<()> {
        self.shared.trouble.get().cloned().map_or(Ok(()), Err)?;
        // While the feeder is inside NCCL it may be waiting for the driver, and it asks by itself.
        let nccl = self.shared.nccl.try_lock().ok();
        nccl.as_deref().and_then(Option::as_ref).map_or(Ok(()), |nccl| nccl.is_idle().map(drop))
    }

    fn fail(&self, job: &Job, failure: Failure) -> Error {
        let Shared { twin, group, without_nccl, fault, .. } = &*self.shared;
        let error = match failure {
            Failure::Common(error) => error,
            // A call between pods has failed, so the sidecars know of the failure already.
            Failure::Own(error) if !error.ranks.is_empty() || error.kind == ErrorKind::Stall => {
                error
            }
            Failure::Own(error) => {
                let what = format!("failed in {}: {error}", job.terms.name);
                let rank = twin.info().world_rank;
                let detail = format!("rank {rank} {what}");
                twin.give_up(what);
                Error { detail, ranks: RankSet::of(rank), ..error }
            }
        };
        // Ranks learn of a stall at different times. The sidecars must know of it before this one
        // cancels its calls or closes its groups, or they would blame that for what follows. Only
        // the requests of one session keep their order, so each group is told through its own.
        if error.kind == ErrorKind::Stall {
            let others = self.crossers.iter().chain(without_nccl.get()).flatten();
            for each in others.chain([twin]) {
                each.declare_stall(each.info(), &error);
            }
            twin.declare_stall(group, &error);
        }
        fault.get_or_init(|| error).clone()
    }

    /// An abort waits for the stream, and so for the gates that this thread has yet to open.
    fn abort_nccl(&mut self) {
        if self.abort.is_none() && self.crossers[1].is_some() {
            let shared = self.shared.clone();
            let abort = move || {
                let nccl = lock(&shared.nccl).take();
                drop(nccl);
            };
            let spawned = thread::Builder::new().name("paceline-abort".into()).spawn(abort.clone());
            self.abort = spawned.map_err(|_| abort()).ok();
        }
    }
}
