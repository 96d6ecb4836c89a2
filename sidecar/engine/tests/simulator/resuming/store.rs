//! The steps of `clients/python/paceline/_checkpoint/store.py`, under the same names.

use std::{cell::RefCell, collections::BTreeSet, ops::Range};

use paceline_core::{ArraySpec, DType, Rank};
use paceline_protocol::{
    Fault, Operation,
    checkpoint::{Call, Id, Label, Whereabouts, keepers, newest_whole},
};

use super::{
    ledger::{Ledger, contents},
    process::{Communicator, Handle, bytes, words},
};

const WRITE: i64 = 0;
const COPY: i64 = 1;
const READ: i64 = 2;
const EMPTY: Label =
    Label { id: Id { epoch: 0, serial: 0, step: 0, parts: 0 }, part: 0, is_safe: false };

/// A rank, one of its slots, and a number in that.
type Area = [u64; 3];

pub struct Store<'a> {
    comm: Communicator<'a>,
    ledger: &'a RefCell<Ledger>,
    labels: [Vec<Label>; 2],
    copies: Vec<Handle>,
    coming: Vec<Label>,
    serial: u64,
    slot: u64,
    has_fallback: bool,
    /// For each part of `found`, the areas that hold it.
    areas: Vec<Vec<Area>>,
    pub found: Option<Id>,
    pub safe_step: u64,
    pub leaving: BTreeSet<usize>,
}

fn key(slot: u64, what: impl std::fmt::Display) -> String {
    format!("{slot}/{what}")
}

pub fn leaving(rows: &[[u64; 4]]) -> BTreeSet<usize> {
    (0..rows.len()).filter(|rank| rows[*rank][2] != 0).collect()
}

impl<'a> Store<'a> {
    pub async fn new(comm: Communicator<'a>, ledger: &'a RefCell<Ledger>) -> Result<Self, Fault> {
        let (mut labels, mut own) = ([vec![], vec![]], Vec::<[u64; 9]>::new());
        for (slot, labels) in (0..).zip(&mut labels) {
            let rows = comm.load(&key(slot, "labels")).await?;
            for (number, row) in (0..).zip(rows.as_chunks().0) {
                labels.push(Label::from_words(*row));
                let [a, b, c, d, e, f] = *row;
                own.push([comm.rank(), slot, number, a, b, c, d, e, f]);
            }
        }
        let split = |[rank, slot, number, label @ ..]: [u64; 9]| {
            ([rank, slot, number], Label::from_words(label))
        };
        let (places, all): (Vec<Area>, Vec<_>) =
            comm.allgather(&own).await?.into_iter().map(split).unzip();
        let whole = newest_whole(&all).unwrap_or_default();
        let areas: Vec<Vec<_>> =
            whole.iter().map(|part| part.iter().map(|at| places[*at]).collect()).collect();
        let kept = areas.iter().flatten().rfind(|[rank, ..]| *rank == comm.rank());
        let safe = all.iter().filter(|label| label.is_safe);
        Ok(Self {
            comm,
            ledger,
            labels,
            copies: Vec::new(),
            coming: Vec::new(),
            serial: all.iter().map(|label| label.id.serial).max().unwrap_or(0),
            slot: kept.map_or(0, |[_, slot, _]| 1 - slot),
            has_fallback: kept.is_some(),
            found: whole.first().map(|part| all[part[0]].id),
            safe_step: safe.map(|label| label.id.step).max().unwrap_or(0),
            leaving: BTreeSet::new(),
            areas,
        })
    }

    async fn list(&mut self, slot: u64, labels: Vec<Label>) -> Result<(), Fault> {
        let words: Vec<_> = labels.iter().flat_map(|label| label.to_words()).collect();
        self.comm.save(&key(slot, "labels"), &words).await?;
        for label in labels.iter().filter(|label| **label != EMPTY) {
            self.ledger.borrow_mut().list(self.comm.place, *label);
        }
        self.labels[slot as usize] = labels;
        Ok(())
    }

    fn start(&self, call: Call) -> Handle {
        self.comm.start(Operation::Checkpoint(call), None)
    }

    pub async fn locate(&self, size: u64) -> Result<Vec<[u64; 4]>, Fault> {
        let own = words(self.comm.process.wait(self.start(Call::Locate)).await?);
        self.comm.allgather(&[[own[0], own[1], own[2], size]]).await
    }

    pub async fn begin(&mut self, step: u64, size: u64) -> Result<(), Fault> {
        let (comm, rank, slot) = (self.comm, self.comm.place.rank, self.slot);
        let rows = self.locate(size).await?;
        let whereabouts = |[whereabouts @ .., _]: &[u64; 4]| Whereabouts::from_words(*whereabouts);
        let keepers = keepers(&Vec::from_iter(rows.iter().map(whereabouts)));
        self.leaving = leaving(&rows);
        let kept = (0..rows.len()).filter(|other| keepers[*other] == Some(rank));
        let parts: Vec<_> = [rank.index()].into_iter().chain(kept).collect();
        let sizes: Vec<_> = parts.iter().map(|part| rows[*part][3]).collect();
        self.serial += 1;
        let id = Id { epoch: comm.place.epoch.0, serial: self.serial, step, parts: comm.size() };
        let label = |part: &usize| Label { id, part: *part as u64, is_safe: false };
        self.coming = parts.iter().map(label).collect();
        self.ledger.borrow_mut().write(id, comm.rank(), size);
        self.reserve(slot, &sizes).await?;
        if !self.has_fallback {
            self.reserve(1 - slot, &sizes).await?;
        }

        let own = key(slot, 0);
        let receiving =
            self.start(Call::Recv { key: own.clone(), bytes: size, src: rank, tag: WRITE });
        let array = ArraySpec::new(DType::UInt8, &[size]);
        let data = contents(id, comm.rank(), size);
        comm.call(Operation::Send { array, dst: rank, tag: WRITE }, Some(data)).await?;
        comm.process.wait(receiving).await?;
        self.list(slot, [&self.coming[..1], &self.labels[slot as usize][1..]].concat()).await?;
        let receive = |number: usize| {
            let src = Rank(parts[number] as u32);
            Call::Recv { key: key(slot, number), bytes: sizes[number], src, tag: COPY }
        };
        let send = |dst| Call::Send { key: own, offset: 0, bytes: size, dst, tag: COPY };
        let copies = (1..parts.len()).map(receive).chain(keepers[rank.index()].map(send));
        self.copies = copies.map(|call| self.start(call)).collect();
        Ok(())
    }

    async fn reserve(&mut self, slot: u64, sizes: &[u64]) -> Result<(), Fault> {
        let count = sizes.len().max(self.labels[slot as usize].len());
        self.list(slot, vec![EMPTY; count]).await?;
        for number in (0..count).rev() {
            let bytes = sizes.get(number).copied().unwrap_or(0);
            let reserving = self.start(Call::Reserve { key: key(slot, number), bytes });
            self.comm.process.wait(reserving).await?;
        }
        self.labels[slot as usize].truncate(sizes.len());
        Ok(())
    }

    pub async fn is_full(&mut self, waits: bool) -> Result<bool, Fault> {
        if !(waits || self.copies.iter().all(|copy| self.comm.process.is_done(*copy))) {
            return Ok(false);
        }
        for copy in std::mem::take(&mut self.copies) {
            self.comm.process.wait(copy).await?;
        }
        if self.labels[self.slot as usize] != self.coming {
            self.list(self.slot, self.coming.clone()).await?;
        }
        Ok(true)
    }

    pub async fn confirm(&mut self) -> Result<(), Fault> {
        let safe = self.coming.iter().map(|label| Label { is_safe: true, ..*label });
        self.list(self.slot, safe.collect()).await?;
        (self.slot, self.has_fallback) = (1 - self.slot, true);
        Ok(())
    }

    pub async fn finish(&mut self) -> Result<(), Fault> {
        self.is_full(true).await?;
        self.comm.barrier().await?;
        self.confirm().await
    }

    /// Returns the bytes of each of these ranges of `found`'s parts.
    pub async fn read(&self, spans: &[(u64, Range<u64>)]) -> Result<Vec<Vec<u8>>, Fault> {
        let (comm, rank, size) = (self.comm, self.comm.rank(), self.comm.size());
        let row = |(part, range): &(u64, Range<u64>)| {
            let areas = &self.areas[*part as usize];
            let near = areas.iter().find(|[holder, ..]| *holder == rank);
            let [holder, slot, number] = *near.unwrap_or(&areas[rank as usize % areas.len()]);
            [rank, holder, slot, number, range.start, range.end]
        };
        let own: Vec<_> = spans.iter().map(row).collect();
        let table = comm.allgather(&own).await?;
        let mut read = vec![Vec::new(); spans.len()];
        for distance in 0..size {
            let (reader, holder) = ((rank + distance) % size, (rank + size - distance) % size);
            let mut owed = table.iter().filter(|row| row[..2] == [reader, rank]);
            let mut wanted = (0..own.len()).filter(|at| own[*at][1] == holder);
            while let turn @ ((Some(_), _) | (_, Some(_))) = (owed.next(), wanted.next()) {
                let sending = turn.0.map(|&[_, _, slot, number, offset, end]| {
                    let (key, dst) = (key(slot, number), Rank(reader as u32));
                    self.start(Call::Send { key, offset, bytes: end - offset, dst, tag: READ })
                });
                if let Some(at) = turn.1 {
                    let src = Some(Rank(holder as u32));
                    let receive = Operation::Recv { src, tag: READ, array: None };
                    read[at] = bytes(comm.call(receive, None).await?);
                }
                if let Some(sending) = sending {
                    comm.process.wait(sending).await?;
                }
            }
        }
        Ok(read)
    }
}
