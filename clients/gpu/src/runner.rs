//! Puts one job's work on its team's stream.
//!
//! For a caller that runs ahead, the job is *gated*: all its work is enqueued at once, and wherever
//! that depends on the host or on another stream, the stream waits. Otherwise this thread waits in
//! those places, so the stream holds only work that can run, and can always be drained.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc::Sender},
    time::{Duration, Instant},
};

use paceline::{
    Communicator, Error, Result,
    raw::{Destination, Handed, Layout, Movement, Operation, Request, View, Work},
};

use crate::{
    access::{pack, unpack},
    crossing::{SLOTS, Slots, Span},
    driver::{Event, Memory, Stream},
    job::{Job, Outcome},
    lock,
    plan::{self, Place, Primitive, Stage},
    roll_call::{PERIOD, Standing, pause},
    team::{Shared, Step},
};

/// The caller keeps the call's arrays until the stream has done the job's work, or lets them be
/// used again only by a stream that waits for that. Each `unsafe` here relies on this.
pub struct Runner<'a> {
    pub shared: &'a Shared,
    pub stream: Stream,
    pub job: &'a Job,
    pub slots: &'a mut Option<Slots>,
    pub last_mark: &'a mut u32,
    pub steps: Sender<(u32, Step)>,
    pub is_gated: bool,
}

/// A call's arrays, in the order of `crossing::Side`.
type Sides = [Option<View>; 3];

impl Runner<'_> {
    pub fn run(mut self, handed: &[Handed], wants_nccl: bool, mut outcome: Outcome) {
        let enqueued = self.enqueue(handed, wants_nccl, &mut outcome);
        let Self { shared, stream, job, is_gated, steps, .. } = self;
        drop(steps);
        let end = Event::new(shared.gpu).and_then(|end| end.record(stream).map(|()| end));
        let launched = end.and_then(|end| {
            job.note_launch(Arc::new(end), is_gated && enqueued.is_ok());
            enqueued
        });
        launched.err().map(|error| shared.trouble.set(error));
        if !is_gated {
            while !job.wait_for_verdict(PERIOD) {
                shared.probe(job);
            }
            if job.error().is_some() {
                // Once NCCL is aborted, nothing on the stream waits.
                let _ = shared.gpu.synchronize(stream);
            }
        }
        job.let_go(outcome);
    }

    fn enqueue(
        &mut self,
        handed: &[Handed],
        wants_nccl: bool,
        outcome: &mut Outcome,
    ) -> Result<()> {
        if wants_nccl {
            self.wait(|| Ok(self.shared.without_nccl.get().is_some()))?;
        }
        let places: Vec<_> = handed.iter().map(|part| self.place(part)).collect();
        if self.slots.is_none() && places.iter().flatten().any(|place| place.pods > 1) {
            *self.slots = Some(Slots::new(self.shared.gpu, &self.shared.twin)?);
        }
        self.is_gated = self.job.terms.alarm.is_some()
            && places.iter().all(Option::is_some)
            && self.slots.as_ref().is_none_or(Slots::are_pinned)
            && !handed.iter().any(|part| self.makes_array(part));
        self.begin()?;
        for (part, place) in handed.iter().zip(places) {
            match (place, self.shared.without_nccl.get()) {
                (Some(place), _) => self.enqueue_part(place, part, outcome)?,
                (None, Some(Some(spare))) => self.stream_through_host(spare, part, outcome)?,
                (None, _) => unreachable!("only a call that suits NCCL can lack crossings"),
            }
        }
        let mark = self.mark(Step::End)?;
        if self.is_gated { self.gate(mark) } else { Ok(()) }
    }

    /// Returns `None` for a call that only NCCL could have run, in a group that has none.
    fn place(&self, Handed { operation, handover, .. }: &Handed) -> Option<Place> {
        let group = &self.shared.group;
        if self.shared.may_have_nccl() && plan::suits_nccl(group, operation) {
            return Some(Place::new(group));
        }
        // One rank's arguments do not show whether all lengths are equal.
        let can_cross = match (operation, &handover.shards) {
            (Operation::Move { how, .. }, Some((_, shards))) => {
                *how == Movement::Allgather && shards.iter().all(|shard| shard.len == shards[0].len)
            }
            _ => plan::can_cross(group, operation),
        };
        can_cross.then(|| Place::without_nccl(group))
    }

    fn makes_array(&self, Handed { operation, output, .. }: &Handed) -> bool {
        let rank = self.shared.group.rank;
        let has_result = match operation {
            Operation::Move { how: Movement::Gather { root }, .. } => *root == rank,
            Operation::Move { .. } => true,
            _ => operation.output(rank, self.shared.group.size).is_some(),
        };
        has_result && matches!(output, Destination::New)
    }

    /// Comes after the jobs of other groups, and after the caller's stream.
    fn begin(&mut self) -> Result<()> {
        let access = &self.job.terms.access;
        if let Some(turn) = self.job.terms.turn {
            self.wait(|| Ok(if self.is_gated { turn.has_come() } else { turn.is_first() }))?;
            turn.previous().map_or(Ok(()), |previous| previous.precede(self.stream))?;
        }
        self.stand(Standing::BehindItsStream)?;
        if self.is_gated {
            access.ready.precede(self.stream)?;
        } else {
            self.wait(|| access.poll())?;
        }
        self.stand(Standing::Running)
    }

    fn stand(&mut self, standing: Standing) -> Result<()> {
        if self.is_gated {
            return self.mark(Step::Stand(standing)).map(drop);
        }
        self.announce(*self.last_mark, Step::Stand(standing));
        Ok(())
    }

    fn mark(&mut self, step: Step) -> Result<u32> {
        let mark = self.last_mark.wrapping_add(1);
        self.shared.marks.put_mark(self.stream, mark)?;
        *self.last_mark = mark;
        self.announce(mark, step);
        Ok(mark)
    }

    fn announce(&self, mark: u32, step: Step) {
        self.steps.send((mark, step)).expect("the watcher takes a flight's steps to the last");
    }

    fn gate(&self, mark: u32) -> Result<()> {
        if self.is_gated {
            self.shared.marks.put_gate(self.stream, mark)
        } else {
            self.wait(|| Ok(self.shared.marks.is_open(mark)))
        }
    }

    /// Comes before copies that may be to or from pageable memory, which no gated job has. Those
    /// wait for the stream inside the driver, and would hold up an abort of the kernel before them.
    fn drain(&mut self) -> Result<()> {
        if self.is_gated {
            return Ok(());
        }
        let mark = self.mark(Step::Stand(Standing::Running))?;
        self.wait(|| Ok(self.shared.marks.is_reached(mark)))
    }

    /// Fails once the group has. The watcher sees to it that this happens in time.
    fn wait(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let began = Instant::now();
        let mut probed = began;
        loop {
            let is_done = is_done()?;
            self.shared.fault.get().cloned().map_or(Ok(()), Err)?;
            if is_done {
                return Ok(());
            }
            if probed.elapsed() > PERIOD {
                self.shared.probe(self.job);
                probed = Instant::now();
            }
            pause(began);
        }
    }

    fn enqueue_part(&mut self, place: Place, part: &Handed, outcome: &mut Outcome) -> Result<()> {
        let Handed { handover, operation, input, output } = part;
        let routes = match (operation, &handover.shards) {
            (Operation::Move { how, .. }, Some((template, shards))) => {
                Some(how.resolve(template, shards).map_err(|misfit| Error::usage(misfit.1))?)
            }
            _ => None,
        };
        let result = match &routes {
            Some(routes) => routes.outputs[place.rank.index()].clone(),
            None => operation.output(place.rank, place.size()),
        };
        let gpu = self.shared.gpu;
        // SAFETY: see above. These views only describe memory, and are given to no call.
        let run =
            |start: usize, len| unsafe { View::new(start as *mut u8, Layout::contiguous(len)) };
        let needs = place.scratch(operation, input.as_ref(), output);
        let lent = self.job.terms.scratch.iter().find(|(_, bytes)| *bytes >= needs.bytes());
        let [packed_input, packed_output, sums] =
            needs.offsets().map(|offset| lent.map_or(0, |(start, _)| *start) + offset);
        assert!(lent.is_some() || needs.bytes() == 0, "a call is offered with its scratch");

        let mut source = input.clone();
        if let Some(view) = source.as_mut().filter(|_| needs.input > 0) {
            self.drain()?;
            // SAFETY: see above.
            unsafe { pack(gpu, view, 0..view.bytes(), packed_input, self.stream)? };
            *view = run(packed_input, view.bytes());
        }
        let fused_output = output.view().filter(|_| needs.output > 0 || needs.is_in_place);
        let target = match (fused_output, output, result) {
            (Some(view), ..) => Some(run(packed_output, view.bytes())),
            (_, Destination::New, Some(array)) => {
                let memory = Memory::new(gpu, array.bytes() as usize, self.stream)?;
                let memory = &outcome.made.insert((array, memory)).1;
                Some(run(memory.address, memory.len))
            }
            _ => output.view().cloned(),
        };
        let [from, to] = [&source, &target].map(|view| Some(view.as_ref()?.contiguous()?.start));
        // NCCL wants an address also for the side that a rank does not use.
        let [from, to] = [from.or(to), to.or(from)].map(Option::unwrap_or_default);
        let stages = place.stages(operation, routes.as_ref(), [from, to, sums]);
        self.enqueue_stages(place, stages, &[source, target, Some(run(sums, needs.sums))])?;
        let Some(view) = fused_output else { return Ok(()) };
        self.drain()?;
        // SAFETY: see above.
        unsafe { unpack(gpu, to, view, 0..view.bytes(), self.stream) }
    }

    /// All ranks of a pod give NCCL the same work in the same order, whatever their timing.
    fn enqueue_stages(&mut self, place: Place, stages: Vec<Stage>, sides: &Sides) -> Result<()> {
        let gpu = self.shared.gpu;
        let mut crossing_now = VecDeque::new();
        for (number, Stage { before, across, after }) in stages.into_iter().enumerate() {
            self.launch(&before)?;
            let Some(crossing) = across else { continue };
            if crossing_now.len() == SLOTS {
                self.end_crossing(crossing_now.pop_front(), sides)?;
            }
            let slots = self.slots.as_ref().expect("a job with crossings has slots");
            let slot = slots.address(number);
            if !slots.are_pinned() {
                self.drain()?;
            }
            for (view, range, offset) in runs(crossing.input.as_ref(), sides) {
                // SAFETY: see above; the slot's last crossing has ended earlier on the stream.
                unsafe { pack(gpu, view, range, slot + offset, self.stream)? };
            }
            // SAFETY: the request runs between the mark and the gate, and the team keeps the slots
            // for longer than its watcher.
            let request = unsafe { crossing.request(slot) }.into();
            let mark = self.mark(Step::Cross { request, is_of_column: place.has_nccl() })?;
            crossing_now.push_back((mark, slot, crossing.output, after));
        }
        crossing_now.into_iter().try_for_each(|crossing| self.end_crossing(Some(crossing), sides))
    }

    fn end_crossing(
        &self,
        crossing: Option<(u32, usize, Span, Vec<Primitive>)>,
        sides: &Sides,
    ) -> Result<()> {
        let Some((mark, slot, output, after)) = crossing else { return Ok(()) };
        self.gate(mark)?;
        for (view, range, offset) in runs(Some(&output), sides) {
            // SAFETY: see above.
            unsafe { unpack(self.shared.gpu, slot + offset, view, range, self.stream)? };
        }
        self.launch(&after)
    }

    fn launch(&self, primitives: &[Primitive]) -> Result<()> {
        if primitives.iter().all(|primitive| primitive.bytes() == 0) {
            return Ok(());
        }
        let aborted = || Error::usage("NCCL has been aborted");
        let nccl = &self.shared.nccl;
        // SAFETY: see above; the plan stays inside the call's arrays.
        unsafe { lock(nccl).as_ref().ok_or_else(aborted)?.launch(primitives, self.stream)? };
        self.wait(|| lock(nccl).as_ref().ok_or_else(aborted)?.is_idle())
    }

    fn stream_through_host(
        &self,
        spare: &Communicator,
        part: &Handed,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let Handed { operation, input, output, .. } = part;
        let work = Work::One {
            operation: operation.clone(),
            input: input.clone(),
            output: output.clone(),
        };
        // The roll call keeps the time.
        let request =
            Request { timeout: Some(Duration::MAX), background: true, ..Request::new(work) };
        let call = spare.start(request)?;
        self.wait(|| Ok(call.wait_for(Duration::ZERO)))?;
        call.wait().map(|host| outcome.host = host)
    }
}

/// Each run of a span, as a range of its array and an offset in the slot. A broadcast's root may
/// have no output.
fn runs<'a>(
    span: Option<&'a Span>,
    sides: &'a Sides,
) -> impl Iterator<Item = (&'a View, std::ops::Range<usize>, usize)> {
    let pair = span.and_then(|span| Some((span, sides[span.side as usize].as_ref()?)));
    pair.into_iter().flat_map(|(span, view)| span.runs().map(move |(range, at)| (view, range, at)))
}
