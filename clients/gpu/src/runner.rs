//! One call on a team's stream.
#![allow(unsafe_code)]

use std::{collections::VecDeque, time::Duration};

use paceline::{
    Error, Result,
    raw::{self, ArraySpec, Destination, Handed, Layout, Operation, Request, View, Work},
};

use crate::{
    access::{Access, pack, unpack},
    driver::{Event, Gpu, Memory, Stream},
    plan::{Crossing, Place, Primitive, Stage},
    roll_call::{Attempt, RollCall, Standing},
    setup::Links,
};

/// Stages that cross the network at a time: one moves while the next starts or the last ends.
const CROSSINGS: usize = 2;

/// What a call must keep until its stream has drained, also after a failure.
#[derive(Default)]
pub struct Resources {
    /// The call's arrays may have been given to the stream.
    pub is_in_use: bool,
    pub crossings: VecDeque<(raw::Pending, Vec<Primitive>)>,
    scratch: Vec<Memory>,
    pub made: Option<(ArraySpec, Memory)>,
}

/// The call's views stay valid until the job ends, and by then the stream has
/// drained; that is what each `unsafe` here relies on.
pub struct Runner<'a> {
    pub gpu: &'static Gpu,
    pub links: &'a Links,
    pub stream: Stream,
    pub mark: Event,
}

impl Runner<'_> {
    pub fn run(
        &self,
        place: Place,
        handed: &Handed,
        roll: &mut RollCall,
        own: &mut Resources,
    ) -> Attempt {
        let Handed { handover, operation, input, output } = handed;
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
        let mut scratch = |bytes| {
            Ok::<_, Error>(own.scratch.push_mut(Memory::new(self.gpu, bytes, self.stream)?).address)
        };
        // A fused call's arrays are packed into one, and its result is taken apart again.
        let from = match input.as_ref().map(|view| (view, view.contiguous())) {
            None => None,
            Some((_, Some(run))) => Some(run.start),
            Some((view, None)) => {
                let packed = scratch(view.bytes())?;
                // SAFETY: see above.
                unsafe { pack(self.gpu, view, packed, self.stream)? };
                Some(packed)
            }
        };
        let to = match (output, result) {
            (Destination::View(view), _) => {
                Some(view.contiguous().map_or_else(|| scratch(view.bytes()), |run| Ok(run.start))?)
            }
            (Destination::New, Some(array)) => {
                let memory = Memory::new(self.gpu, array.bytes() as usize, self.stream)?;
                Some(own.made.insert((array, memory)).1.address)
            }
            _ => None,
        };
        let spare = Some(place.scratch_bytes(operation))
            .filter(|bytes| *bytes > 0)
            .map_or(Ok(0), scratch)?;
        // NCCL wants an address also for the side that a rank does not use.
        let [from, to] = [from.or(to), to.or(from)].map(Option::unwrap_or_default);
        self.run_stages(place.stages(operation, routes.as_ref(), [from, to, spare]), roll, own)?;
        if let Some(view) = output.view().filter(|view| view.contiguous().is_none()) {
            // SAFETY: see above.
            unsafe { unpack(self.gpu, to, view, self.stream)? };
        }
        self.drain(roll)
    }

    /// All ranks of a pod give NCCL the same work in the same order, whatever their timing.
    fn run_stages(&self, stages: Vec<Stage>, roll: &mut RollCall, own: &mut Resources) -> Attempt {
        for Stage { before, across, after } in stages {
            self.launch(&before, roll)?;
            let Some(crossing) = across else { continue };
            if own.crossings.len() == CROSSINGS {
                self.end_crossing(roll, own)?;
            }
            own.crossings.push_back((self.cross(crossing)?, after));
        }
        while !own.crossings.is_empty() {
            self.end_crossing(roll, own)?;
        }
        Ok(())
    }

    fn launch(&self, primitives: &[Primitive], roll: &mut RollCall) -> Attempt {
        if primitives.iter().all(|primitive| primitive.bytes() == 0) {
            return Ok(());
        }
        // SAFETY: see above; the plan stays inside the call's arrays.
        unsafe { self.links.nccl.launch(primitives, self.stream)? };
        roll.until(Standing::Running, || self.links.nccl.is_idle())
    }

    /// Starts a call of the column, after all that is on the stream now.
    fn cross(&self, Crossing { operation, input, output }: Crossing) -> Result<raw::Pending> {
        let access = Access::new(self.gpu, self.stream)?;
        let view = |(at, layout): (usize, Layout)| {
            // SAFETY: see above; a crossing ends or is cancelled before the job ends.
            unsafe { View::new(at as *mut u8, layout) }.on(access.clone())
        };
        let work = Work::One {
            operation,
            input: Some(view(input)),
            output: Destination::View(view(output)),
        };
        // The roll call keeps the time, since it can tell better who is late.
        self.links.column.start(Request {
            timeout: Some(Duration::MAX),
            background: true,
            ..Request::new(work)
        })
    }

    fn end_crossing(&self, roll: &mut RollCall, own: &mut Resources) -> Attempt {
        let (call, after) = &own.crossings[0];
        roll.until(Standing::Running, || {
            self.links.nccl.is_idle().map(|_| call.wait_for(Duration::ZERO))
        })?;
        call.wait()?;
        self.launch(after, roll)?;
        own.crossings.pop_front();
        Ok(())
    }

    fn drain(&self, roll: &mut RollCall) -> Attempt {
        self.mark.record(self.stream)?;
        roll.until(Standing::Running, || self.links.nccl.is_idle().and(self.mark.has_passed()))?;
        // A kernel that gives up reports that only here.
        Ok(self.links.nccl.is_idle().map(drop)?)
    }
}
