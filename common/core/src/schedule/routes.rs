//! Which bytes of which input belong in which output, in a call that only moves data.

use std::{collections::BTreeMap, ops::Range};

use super::cutting::len;
use crate::{Rank, Stripes};

#[derive(Debug, Clone)]
pub enum Routes {
    /// The ranks hold ranges of one axis of an array, and want ranges of another, or of the same.
    Slabs { shape: Vec<u64>, element_bytes: u64, from: Shards, to: Shards },
    /// Each rank's input is cut into one run of rows for each rank: `cuts[src]` holds where each
    /// run starts, and then the end. A rank that gave no counts has `None`, and equal runs.
    Rows { row_bytes: u64, rows: Vec<u64>, cuts: Vec<Option<Vec<u64>>> },
    /// An all-to-all of which a pod knows only its own ranks' parts: the bytes of each input that go
    /// to each rank, and those of each output that come from each. No part exceeds `largest_bytes`.
    Parts {
        largest_bytes: u64,
        sent: BTreeMap<Rank, Vec<Range<u64>>>,
        expected: BTreeMap<Rank, Vec<Range<u64>>>,
    },
}

/// Who sends to whom, and the size of the largest piece.
pub(super) enum Pattern {
    /// Each rank sends to those whose ranges overlap its own.
    Neighbours,
    /// One rank sends to all, or receives from all.
    Star {
        piece_bytes: u64,
    },
    AllToAll {
        piece_bytes: u64,
    },
}

#[derive(Debug, Clone)]
pub struct Shards {
    pub axis: usize,
    /// One for each rank.
    pub ranges: Vec<Range<u64>>,
}

/// What one rank has for another.
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    pub src: Rank,
    pub from: Stripes,
    pub to: Stripes,
    pub bytes: u64,
}

impl Shards {
    /// A rank with the longest range, and how many ranks have any.
    fn survey(&self) -> (Rank, usize) {
        let longest = (0..).zip(&self.ranges).max_by_key(|(_, range)| len(range));
        let holders = self.ranges.iter().filter(|range| !range.is_empty()).count();
        (Rank(longest.map_or(0, |(rank, _)| rank)), holders)
    }
}

impl Routes {
    /// This is the same in every pod.
    pub(super) fn pattern(&self) -> Pattern {
        match self {
            Self::Parts { largest_bytes, .. } => Pattern::AllToAll { piece_bytes: *largest_bytes },
            Self::Rows { row_bytes, rows, cuts } => {
                let most = |(total, cuts): (&u64, &Option<Vec<u64>>)| match cuts {
                    Some(cuts) => cuts.windows(2).map(|run| run[1] - run[0]).max().unwrap_or(0),
                    None => total.div_ceil(rows.len() as u64),
                };
                let rows = rows.iter().zip(cuts).map(most).max().unwrap_or(0);
                Pattern::AllToAll { piece_bytes: rows * row_bytes }
            }
            Self::Slabs { from, to, .. } => {
                let ((src, givers), (dst, takers)) = (from.survey(), to.survey());
                let piece_bytes = self.piece(src, dst, &mut 0).bytes;
                if givers.min(takers) <= 1 {
                    Pattern::Star { piece_bytes }
                } else if from.axis == to.axis {
                    Pattern::Neighbours
                } else {
                    Pattern::AllToAll { piece_bytes }
                }
            }
        }
    }

    /// Whether every input and every output is its pieces end to end, in rank order.
    pub(super) fn cuts_rows(&self) -> bool {
        !matches!(self, Self::Slabs { from, to, .. } if from.axis > 0 || to.axis > 0)
    }

    /// If false, the rank's input is empty.
    pub(super) fn gives(&self, src: Rank) -> bool {
        !matches!(self, Self::Slabs { from, .. } if from.ranges[src.index()].is_empty())
    }

    /// If false, the rank's output is empty.
    pub(super) fn takes(&self, dst: Rank) -> bool {
        !matches!(self, Self::Slabs { to, .. } if to.ranges[dst.index()].is_empty())
    }

    /// The size of a piece on its way through other pods. If they cannot know it, it is padded.
    pub(super) fn relayed_bytes(&self, src: Rank, dst: Rank) -> u64 {
        match self {
            Self::Parts { largest_bytes, .. } => *largest_bytes,
            _ => self.piece(src, dst, &mut 0).bytes,
        }
    }

    /// The rows that `src` has for `dst`, if the routes are by rows.
    pub fn rows(&self, src: Rank, dst: Rank) -> Range<u64> {
        let Self::Rows { rows, cuts, .. } = self else { return 0..0 };
        match &cuts[src.index()] {
            Some(cuts) => cuts[dst.index()]..cuts[dst.index() + 1],
            None => super::block(rows[src.index()], rows.len() as u64, dst.0.into()),
        }
    }

    /// `to` is right only if all ranks' pieces for `dst` are asked for in order, with one `filled`.
    pub(super) fn piece(&self, src: Rank, dst: Rank, filled: &mut u64) -> Piece {
        match self {
            Self::Parts { sent, expected, .. } => {
                let from = sent.get(&src).map_or(&(0..0), |parts| &parts[dst.index()]);
                let to = expected.get(&dst).map_or(from, |parts| &parts[src.index()]);
                let [from_start, to_start] = [from, to].map(|part| Stripes::from(part.start));
                Piece { src, from: from_start, to: to_start, bytes: len(to) }
            }
            Self::Rows { row_bytes, .. } => {
                let rows = self.rows(src, dst);
                let from = Stripes::from(rows.start * row_bytes);
                let bytes = len(&rows) * row_bytes;
                Piece {
                    src,
                    from,
                    to: Stripes::from(std::mem::replace(filled, *filled + bytes)),
                    bytes,
                }
            }
            Self::Slabs { shape, element_bytes, from, to } => {
                let have = &from.ranges[src.index()];
                let want = &to.ranges[dst.index()];
                // The bytes in `axes` of an array that has only `cut` of `axis`.
                let size = |axes: Range<usize>, axis: usize, cut: &Range<u64>| -> u64 {
                    axes.map(|at| if at == axis { len(cut) } else { shape[at] }).product::<u64>()
                        * element_bytes
                };
                let all = 0..shape.len();
                let after = |axis: usize| axis + 1..shape.len();
                if from.axis == to.axis {
                    let both = have.start.max(want.start)..have.end.min(want.end);
                    let step = size(after(from.axis), from.axis, have);
                    let within = |own: &Range<u64>| {
                        Stripes::slab(
                            both.start - own.start..both.end.saturating_sub(own.start),
                            len(own),
                            step,
                        )
                    };
                    return Piece {
                        src,
                        from: within(have),
                        to: within(want),
                        bytes: size(all, from.axis, &both),
                    };
                }
                Piece {
                    src,
                    from: Stripes::slab(
                        want.clone(),
                        shape[to.axis],
                        size(after(to.axis), from.axis, have),
                    ),
                    to: Stripes::slab(
                        have.clone(),
                        shape[from.axis],
                        size(after(from.axis), to.axis, want),
                    ),
                    bytes: size(all, from.axis, have).checked_div(shape[to.axis]).unwrap_or(0)
                        * len(want),
                }
            }
        }
    }

    /// The pieces that make up the output of `dst`, in rank order.
    pub fn pieces_for(&self, dst: Rank, ranks: u32) -> impl Iterator<Item = Piece> {
        (0..ranks).scan(0, move |filled, src| Some(self.piece(Rank(src), dst, filled)))
    }
}
