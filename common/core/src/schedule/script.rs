//! Writing a schedule in terms of whole messages, for pods that keep data between steps.
//!
//! A [`Script`] cuts each message into chunks, and counts how much of each kept chunk later steps
//! recall, so that the executor can drop it after its last use.

use std::collections::VecDeque;

use super::{
    cutting::chunks,
    placement::Placement,
    step::{Part, Span, Step, Steps},
};
use crate::PodIndex;

/// Elements that a pod has kept, in some order. Rearranging them moves no data.
#[derive(Debug, Default, Clone)]
pub(super) struct Held {
    spans: VecDeque<Span>,
    len: u64,
}

impl Held {
    pub fn len(&self) -> u64 {
        self.len
    }

    fn push(&mut self, span: Span) {
        self.len += span.elements;
        match self.spans.back_mut() {
            Some(last) if last.chunk == span.chunk && last.start + last.elements == span.start => {
                last.elements += span.elements
            }
            _ if span.elements > 0 => self.spans.push_back(span),
            _ => {}
        }
    }

    pub fn append(&mut self, other: Self) {
        other.spans.into_iter().for_each(|span| self.push(span));
    }

    pub fn pad(&mut self, elements: u64) {
        self.push(Span { chunk: None, start: 0, elements });
    }

    /// Removes and returns the first `elements`.
    pub fn take(&mut self, elements: u64) -> Self {
        let mut taken = Self::default();
        while taken.len < elements {
            let first = self.spans.front_mut().expect("a schedule takes only what it holds");
            let span = Span { elements: first.elements.min(elements - taken.len), ..*first };
            first.start += span.elements;
            first.elements -= span.elements;
            self.spans.pop_front_if(|first| first.elements == 0);
            taken.push(span);
        }
        self.len -= elements;
        taken
    }
}

impl FromIterator<Held> for Held {
    fn from_iter<I: IntoIterator<Item = Held>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.append(part));
        all
    }
}

/// What a pod does with the message that it gets in a swap.
pub(super) enum Incoming {
    /// It keeps so many finished elements.
    Keep(u64),
    /// It merges the message with its own partial results, and keeps the outcome.
    Merge { own: Held, finish: bool },
}

pub(super) struct Script {
    chunk: u64,
    /// How many chunks a pod sends in a swap before it reads its partner's first.
    lead_chunks: usize,
    steps: Vec<Step>,
    /// The step that made each kept chunk.
    keepers: Vec<usize>,
}

impl Script {
    pub fn new(placement: &Placement, chunk: u64) -> Self {
        let lead_chunks = placement.window().chunks() as usize / 2;
        Self { chunk, lead_chunks, steps: Vec::new(), keepers: Vec::new() }
    }

    /// Adds a step, with `recalled` as a source.
    pub fn push(&mut self, recalled: Held, step: Step) {
        for span in &recalled.spans {
            if let Some(chunk) = span.chunk {
                *self.steps[self.keepers[chunk]].keep.get_or_insert(0) += span.elements;
            }
        }
        self.steps.push(Step { recall: recalled.spans.into(), ..step });
    }

    /// As [`push`](Self::push), and keeps the result.
    pub fn keep(&mut self, recalled: Held, step: Step) -> Held {
        let mut kept = Held::default();
        kept.push(Span { chunk: Some(self.keepers.len()), start: 0, elements: step.elements });
        self.keepers.push(self.steps.len());
        self.push(recalled, Step { keep: Some(0), ..step });
        kept
    }

    /// Keeps `len` elements of the inputs, merged with as many from `also` if that is given.
    pub fn read(&mut self, part: Part, len: u64, also: Option<PodIndex>) -> Held {
        let chunks = chunks(len, self.chunk);
        let read = |(offset, elements)| {
            let read = Some(part.after(offset));
            self.keep(Held::default(), Step { elements, read, receive: also, ..Step::default() })
        };
        chunks.map(read).collect()
    }

    /// Sends `len` elements of the inputs, without keeping them.
    pub fn hand_over(&mut self, part: Part, len: u64, to: PodIndex) {
        for (offset, elements) in chunks(len, self.chunk) {
            let read = Some(part.after(offset));
            self.push(Held::default(), Step { elements, read, send: Some(to), ..Step::default() });
        }
    }

    pub fn write(&mut self, part: Part, mut held: Held) {
        for (offset, elements) in chunks(held.len(), self.chunk) {
            let write = Some(part.after(offset));
            self.push(held.take(elements), Step { elements, write, ..Step::default() });
        }
    }

    pub fn send(&mut self, to: PodIndex, held: Held) {
        self.swap(to, held, Incoming::Keep(0));
    }

    pub fn receive(&mut self, from: PodIndex, len: u64) -> Held {
        self.swap(from, Held::default(), Incoming::Keep(len))
    }

    /// Sends and receives by turns, so that neither pod runs out of credit before it reads.
    pub fn swap(&mut self, partner: PodIndex, mut outgoing: Held, incoming: Incoming) -> Held {
        let (len, mut own, finish) = match incoming {
            Incoming::Keep(len) => (len, Held::default(), false),
            Incoming::Merge { own, finish } => (own.len(), own, finish),
        };
        let mut sends = chunks(outgoing.len(), self.chunk);
        let mut send = |script: &mut Self, count: usize| {
            for (_, elements) in sends.by_ref().take(count) {
                let step = Step { elements, send: Some(partner), ..Step::default() };
                script.push(outgoing.take(elements), step);
            }
        };
        let mut received = Held::default();
        send(self, self.lead_chunks);
        for (_, elements) in chunks(len, self.chunk) {
            let step = Step { elements, receive: Some(partner), finish, ..Step::default() };
            received.append(self.keep(own.take(elements.min(own.len())), step));
            send(self, 1);
        }
        send(self, usize::MAX);
        received
    }

    pub fn into_steps(self) -> Steps {
        Box::new(self.steps.into_iter())
    }
}
