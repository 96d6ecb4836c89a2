//! A rank's program: a `Loop` with the steps of `clients/python/paceline/_loop/keeper.py`.

use std::{cell::RefCell, convert::Infallible};

use paceline_core::schedule::CHUNK_BYTES;
use paceline_protocol::{
    Fault, Operation, Reply,
    checkpoint::{Call, Id, Resumption},
    roster::Milestone,
};

use super::{
    ledger::{Ledger, contents},
    process::{Communicator, Handle, Process, words},
    store::{Store, leaving},
};

/// What the program's author has chosen.
#[derive(Debug, Default, Clone, Copy)]
pub struct Settings {
    pub save_every: Option<u64>,
    /// Some parts take several chunks.
    pub has_large_parts: bool,
}

/// Why a program ends.
#[derive(Debug)]
pub enum Error {
    Call(Fault),
    /// No checkpoint is whole, although one had been safe.
    Lost,
    /// No launcher has stopped it after it had regrouped.
    NotRestarted,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Call(fault)
    }
}

struct Keeper<'a> {
    comm: Communicator<'a>,
    store: Store<'a>,
    ledger: &'a RefCell<Ledger>,
    settings: Settings,
    step: u64,
    ballot: Option<(Handle, Handle)>,
    pause: u64,
    next_vote: u64,
    voted_on: Option<u64>,
    copying: Option<u64>,
    in_memory: Option<u64>,
}

pub async fn train(
    process: &Process,
    ledger: &RefCell<Ledger>,
    settings: Settings,
) -> Result<Infallible, Error> {
    process.sleep(0..1500).await;
    let world = process.group(Operation::Join).await?;
    let comm = process.group(Operation::Split { color: Some(0), key: None }).await?;
    let store = Store::new(comm, ledger).await?;
    comm.call(Operation::Checkpoint(Call::Resume(Resumption::Cold)), None).await?;
    let mut keeper = Keeper {
        comm,
        store,
        ledger,
        settings,
        step: 0,
        ballot: None,
        pause: 0,
        next_vote: 0,
        voted_on: None,
        copying: None,
        in_memory: None,
    };
    keeper.restore().await?;
    loop {
        process.sleep(300..500).await;
        let least = words(process.wait(world.start_least(&[keeper.step])).await?);
        assert_eq!(least, [keeper.step], "the ranks are at different steps");
        keeper.step += 1;
        ledger.borrow_mut().finish_step(comm.place, keeper.step);
        if keeper.between_steps().await? {
            keeper.change_world().await?;
            process.group(Operation::Regroup).await?;
            return Err(Error::NotRestarted);
        }
    }
}

impl Keeper<'_> {
    async fn restore(&mut self) -> Result<(), Error> {
        let milestone = self.comm.load(Milestone::KEY).await?;
        let reached = self.store.safe_step.max(milestone.last().copied().unwrap_or(0));
        self.ledger.borrow_mut().restore(self.comm.place, self.store.found, reached);
        match self.store.found {
            Some(id) => Ok(self.read(id).await?),
            None if reached > 0 => Err(Error::Lost),
            None => Ok(()),
        }
    }

    /// The ranks share the parts out, and each also reads the end of one more.
    async fn read(&mut self, id: Id) -> Result<(), Fault> {
        let (rank, size) = (self.comm.rank(), self.comm.size());
        let bytes = |part| self.ledger.borrow().bytes(id, part);
        let own = (0..id.parts).filter(|part| part % size == rank);
        let mut spans: Vec<_> = own.map(|part| (part, 0..bytes(part))).collect();
        let other = self.comm.process.random(0..id.parts);
        spans.push((other, self.comm.process.random(0..bytes(other))..bytes(other)));
        for ((part, range), read) in spans.iter().zip(self.store.read(&spans).await?) {
            let written = &contents(id, *part, range.end)[range.start as usize..];
            assert!(read == written, "part {part} of {id:?} is not what its rank wrote");
        }
        self.step = id.step;
        Ok(())
    }

    /// Returns true if the world is about to change.
    async fn between_steps(&mut self) -> Result<bool, Fault> {
        if self.in_memory.is_none() {
            self.save().await?;
            self.finish_copying().await?;
        } else if self.settings.save_every.is_some_and(|every| self.step.is_multiple_of(every)) {
            self.save().await?;
        }
        if self.step < self.next_vote {
            return Ok(false);
        }
        if self.count_votes().await? {
            return Ok(true);
        }
        self.vote().await?;
        Ok(self.pause == 0 && self.count_votes().await?)
    }

    /// What depends on a rank's clock is left to chance.
    async fn vote(&mut self) -> Result<(), Fault> {
        let process = self.comm.process;
        let pause = process.random(1..16).min(6).div_ceil(2) - process.random(0..2);
        let is_full = self.copying.is_some() && self.store.is_full(false).await?;
        let has_time = self.settings.save_every.is_none() && process.random(0..10) > 0;
        let least = self.comm.start_least(&[is_full.into(), has_time.into(), pause]);
        self.ballot = Some((least, self.comm.start(Operation::Agree { flag: true }, None)));
        self.voted_on = self.copying;
        Ok(())
    }

    async fn count_votes(&mut self) -> Result<bool, Fault> {
        let Some((least, agreed)) = self.ballot.take() else { return Ok(false) };
        let least = words(self.comm.process.wait(least).await?);
        let agreed = self.comm.process.wait(agreed).await?;
        let (&[is_full, has_time, pause], Reply::Agreed(agreement)) = (&least[..], agreed) else {
            unreachable!()
        };
        (self.pause, self.next_vote) = (pause, self.step + pause.max(1));
        if is_full == 1 && self.copying.is_some() && self.copying == self.voted_on {
            self.store.confirm().await?;
            self.note_safe(self.comm.process.random(0..2) == 0).await?;
        }
        let changes = agreement.joiners > 0;
        if !changes && has_time == 1 && self.copying.is_none() {
            self.save().await?;
        }
        Ok(changes)
    }

    async fn save(&mut self) -> Result<(), Fault> {
        if self.in_memory == Some(self.step) {
            return Ok(());
        }
        self.finish_copying().await?;
        self.comm.barrier().await?;
        let is_large = self.settings.has_large_parts && self.comm.process.random(0..8) == 0;
        let most_bytes = if is_large { 3 * CHUNK_BYTES as u64 } else { 2000 };
        self.store.begin(self.step, self.comm.process.random(8..most_bytes)).await?;
        (self.copying, self.in_memory) = (Some(self.step), Some(self.step));
        Ok(())
    }

    async fn finish_copying(&mut self) -> Result<(), Fault> {
        if self.copying.is_some() {
            self.store.finish().await?;
            self.note_safe(true).await?;
        }
        Ok(())
    }

    async fn note_safe(&mut self, milestone_is_due: bool) -> Result<(), Fault> {
        let step = self.copying.take().expect("a checkpoint is being copied");
        if self.comm.rank() == 0 && milestone_is_due {
            self.comm.save(Milestone::KEY, &[1, step]).await?;
        }
        Ok(())
    }

    async fn change_world(&mut self) -> Result<(), Fault> {
        loop {
            self.in_memory = None;
            self.save().await?;
            self.finish_copying().await?;
            if leaving(&self.store.locate(0).await?) == self.store.leaving {
                return Ok(());
            }
        }
    }
}
