//! The steps that schedules consist of.

use smallvec::SmallVec;

use crate::{PodIndex, Rank, Stripes};

pub type Steps = Box<dyn Iterator<Item = Step> + Send>;

/// The most lines that a schedule has.
pub const LINES: u8 = 8;

/// Steps that run in order.
pub struct Strand {
    /// Each line has its own sequence of chunks between two pods, and its own credit. In each pod,
    /// only one strand sends in a sequence, and only one receives.
    pub line: u8,
    pub steps: Steps,
}

/// All that one pod does in a call. Its strands run side by side, and only a lone one keeps results.
pub struct Schedule(pub SmallVec<[Strand; 1]>);

impl From<Steps> for Schedule {
    fn from(steps: Steps) -> Self {
        Self::from_iter([Strand { line: 0, steps }])
    }
}

impl FromIterator<Strand> for Schedule {
    fn from_iter<I: IntoIterator<Item = Strand>>(strands: I) -> Self {
        Self(strands.into_iter().collect())
    }
}

/// One chunk's way through one pod: its sources are combined, and the result goes to its sinks.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Step {
    pub elements: u64,
    /// Source: the next chunk from this pod.
    pub receive: Option<PodIndex>,
    /// Source: parts of results that earlier steps have kept, end to end.
    pub recall: Vec<Span>,
    /// Source: inputs of ranks in this pod.
    pub read: Option<Part>,
    /// The sources hold every rank's input, so the reduction ends here.
    pub finish: bool,
    /// Sink: another pod.
    pub send: Option<PodIndex>,
    /// Sink: outputs of ranks in this pod.
    pub write: Option<Part>,
    /// Sink: the sidecar's memory, until later steps have recalled so many elements of it in all.
    pub keep: Option<u64>,
}

/// A part of a kept result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// Counts the steps that keep their result. `None` stands for padding, which is bytes of zero.
    pub chunk: Option<usize>,
    pub start: u64,
    pub elements: u64,
}

impl Step {
    /// Whether the step computes. If not, it passes a chunk on, which is finished if it was received.
    pub fn combines(&self) -> bool {
        self.read.is_some() || self.finish || (self.receive.is_some() && !self.recall.is_empty())
    }
}

/// A place in the arrays of this pod's ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Part {
    /// The first and the last rank. Reading from several is the reduction inside the pod.
    pub(super) ranks: (Rank, Rank),
    /// In bytes. The offset counts from the start of these.
    pub stripes: Stripes,
    pub offset_elements: u64,
}

impl Part {
    pub(super) fn of_run(first: Rank, last: Rank) -> Self {
        Self { ranks: (first, last), stripes: Stripes::from(0), offset_elements: 0 }
    }

    pub(super) fn all(offset_elements: u64) -> Self {
        Self { offset_elements, ..Self::of_run(Rank(0), Rank(u32::MAX)) }
    }

    pub(super) fn of(rank: Rank, offset_elements: u64) -> Self {
        Self { offset_elements, ..Self::of_run(rank, rank) }
    }

    pub(super) fn within(self, stripes: Stripes) -> Self {
        Self { stripes, ..self }
    }

    pub(super) fn after(self, elements: u64) -> Self {
        Self { offset_elements: self.offset_elements + elements, ..self }
    }

    pub fn includes(&self, rank: Rank) -> bool {
        (self.ranks.0..=self.ranks.1).contains(&rank)
    }
}
