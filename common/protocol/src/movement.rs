//! Collectives that rearrange an array whose shards may differ in length.
//!
//! Ranks must agree on a *template*, which is their array without the length of its sharded axis.
//! They tell each other their [`Shard`]s, from which each can work out every rank's output.

use std::ops::Range;

use paceline_core::{
    ArraySpec, Rank, list,
    schedule::{Routes, Shards, block, end_to_end},
};
use serde::{Deserialize, Serialize};

use crate::{
    Counts, Fault,
    arguments::{check_counts, rank_argument},
    limits,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Movement {
    Allgather,
    Gather {
        root: Rank,
    },
    Scatter {
        root: Rank,
    },
    /// Rows for each rank. Without counts, equal parts.
    Alltoall {
        counts: Option<Vec<u64>>,
    },
    Redistribute {
        from_axis: usize,
        to_axis: usize,
    },
    /// One length may be -1, which stands for whatever is left.
    Reshape {
        shape: Vec<i64>,
    },
    /// An all-to-all whose receivers know their counts too. Between pods it needs no shards.
    Exchange(Counts),
}

/// What one rank brings to a movement, apart from its data.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub len: u64,
    pub counts: Option<Vec<u64>>,
    pub out: Option<ArraySpec>,
}

pub struct Resolved {
    pub routes: Routes,
    /// One for each rank.
    pub outputs: Vec<Option<ArraySpec>>,
}

/// Sizes that do not fit together: the ranks at fault, and the cause.
pub struct Misfit(pub Vec<Rank>, pub String);

impl Movement {
    /// Reads the axes of `redistribute`, which count from the end if negative.
    pub fn redistribute(from_axis: i64, to_axis: i64, array: &ArraySpec) -> Result<Self, Fault> {
        let axes = array.shape.len() as i64;
        let axis = |name, axis: i64| {
            let in_range = (-axes..axes).contains(&axis).then(|| axis.rem_euclid(axes) as usize);
            in_range.ok_or_else(|| {
                Fault::usage(format!("{name} is {axis}, but x is {array}, with {axes} axes"))
            })
        };
        Ok(Self::Redistribute {
            from_axis: axis("from_axis", from_axis)?,
            to_axis: axis("to_axis", to_axis)?,
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Allgather => "allgather",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Alltoall { .. } | Self::Exchange(_) => "alltoall",
            Self::Redistribute { .. } => "redistribute",
            Self::Reshape { .. } => "reshape",
        }
    }

    pub fn arguments(&self) -> Option<String> {
        match self {
            Self::Allgather | Self::Alltoall { .. } => None,
            Self::Exchange(_) => Some("with expected counts".into()),
            Self::Gather { root } | Self::Scatter { root } => Some(format!("root={root}")),
            Self::Redistribute { from_axis, to_axis } => {
                Some(format!("from_axis={from_axis}, to_axis={to_axis}"))
            }
            Self::Reshape { shape } => Some(format!("shape=[{}]", list(shape))),
        }
    }

    /// The axis on which the ranks' inputs may differ.
    pub fn sharded_axis(&self) -> usize {
        if let Self::Redistribute { from_axis, .. } = self { *from_axis } else { 0 }
    }

    /// Splits a call into what all ranks must share (a movement and a template) and the rest.
    pub fn divide(
        &self,
        array: Option<&ArraySpec>,
        out: Option<&ArraySpec>,
    ) -> (Self, Option<ArraySpec>, Shard) {
        let (shared, counts) = match self {
            Self::Alltoall { counts } => (Self::Alltoall { counts: None }, counts.clone()),
            Self::Exchange(counts) => {
                (Self::Exchange(Counts::default()), Some(counts.sent.clone()))
            }
            other => (other.clone(), None),
        };
        let array = array.map(|array| array.row().stacked(array.rows()));
        let len = array.as_ref().map_or(0, |array| array.shape[self.sharded_axis()]);
        (
            shared,
            array.map(|array| array.with_length(self.sharded_axis(), 0)),
            Shard { len, counts, out: out.cloned() },
        )
    }

    pub(crate) fn check(
        &self,
        array: Option<&ArraySpec>,
        out: Option<&ArraySpec>,
        rank: Rank,
        size: u32,
    ) -> Result<(), Fault> {
        if let Self::Gather { root } | Self::Scatter { root } = self {
            rank_argument("root", root.0, size)?;
        }
        out.map_or(Ok(()), ArraySpec::check)?;
        let array = match (self, array) {
            (Self::Scatter { root }, None) if *root != rank => return Ok(()),
            (Self::Scatter { root }, Some(_)) if *root != rank => {
                return Err(Fault::usage("only the root of a scatter gives an array"));
            }
            (_, None) => {
                return Err(Fault::usage(format!("{} needs an array from this rank", self.name())));
            }
            (_, Some(array)) => array,
        };
        // The axes of the result whose lengths depend on the other ranks.
        let open_axes = match *self {
            Self::Alltoall { counts: Some(_) } if size > limits::RANKS_WITH_COUNTS => {
                return Err(Fault::limit(format!(
                    "alltoall takes counts among at most {} ranks",
                    limits::RANKS_WITH_COUNTS
                )));
            }
            Self::Alltoall { counts: Some(ref counts) } => {
                check_counts(counts, array.rows(), size).map(|()| [0, 0])?
            }
            Self::Exchange(Counts { ref sent, ref expected }) => {
                check_counts(sent, array.rows(), size)?;
                let out = out.ok_or_else(|| Fault::usage("expected counts need an output"))?;
                check_counts(expected, out.rows(), size).map(|()| [0, 0])?
            }
            Self::Alltoall { counts: None } if !array.rows().is_multiple_of(size.into()) => {
                let rows = array.rows();
                return Err(Fault::usage(format!(
                    "x has {rows} rows, which {size} ranks do not divide; give counts"
                )));
            }
            Self::Redistribute { from_axis, to_axis } => {
                let index = |axis: usize| axis.try_into().unwrap_or(i64::MAX);
                Self::redistribute(index(from_axis), index(to_axis), array)
                    .map(|_| [from_axis, to_axis])?
            }
            Self::Reshape { ref shape } => {
                let unknown = shape.iter().filter(|len| **len == -1).count();
                if shape.is_empty() || unknown > 1 || shape.iter().any(|len| *len < -1) {
                    let given = list(shape);
                    return Err(Fault::usage(format!(
                        "shape needs one or more lengths, of which one may be -1, not [{given}]"
                    )));
                }
                let lengths: Vec<u64> = shape.iter().map(|len| len.unsigned_abs()).collect();
                return Ok(ArraySpec::new(array.element.clone(), &lengths).check()?);
            }
            _ => [0, 0],
        };
        let masked = |array: &ArraySpec| {
            open_axes.iter().fold(array.clone(), |array, axis| array.with_length(*axis, 0))
        };
        let model = array.row().stacked(array.rows());
        match out {
            Some(out) if out.shape.len() != model.shape.len() || masked(out) != masked(&model) => {
                Err(Fault::usage(format!(
                    "out is {out}, which cannot be the {} of {array}",
                    self.name()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Works out where everything goes. Nothing about the shards is taken on trust.
    pub fn resolve(&self, template: &ArraySpec, shards: &[Shard]) -> Result<Resolved, Misfit> {
        let ranks = || (0..shards.len() as u32).map(Rank);
        let have = end_to_end(shards.iter().map(|shard| shard.len));
        let whole =
            template.with_length(self.sharded_axis(), have.last().map_or(0, |last| last.end));
        whole.check().map_err(|invalid| Misfit(ranks().collect(), invalid.0))?;
        let blocks = |len| ranks().map(move |rank| block(len, shards.len() as u64, rank.0.into()));
        let rows = whole.rows();

        let mut resolved = match *self {
            Self::Allgather => slabs(&whole, (0, have), (0, ranks().map(|_| 0..rows).collect())),
            Self::Gather { root } => {
                let want = ranks().map(|rank| if rank == root { 0..rows } else { 0..0 });
                slabs(&whole, (0, have), (0, want.collect()))
            }
            Self::Scatter { .. } => slabs(&whole, (0, have), (0, blocks(rows).collect())),
            Self::Alltoall { .. } | Self::Exchange(_) => by_counts(template, shards)?,
            Self::Redistribute { from_axis, to_axis } => {
                let len = whole.shape[to_axis];
                let chosen = |shard: &Shard| shard.out.as_ref()?.shape.get(to_axis).copied();
                let lengths = shards
                    .iter()
                    .zip(blocks(len))
                    .map(|(shard, block)| chosen(shard).unwrap_or(block.end - block.start));
                let want = end_to_end(lengths);
                if let Some(total) = want.last().map(|last| last.end).filter(|total| *total != len)
                {
                    let choosers = ranks()
                        .zip(shards)
                        .filter(|(_, shard)| shard.out.is_some())
                        .map(|(rank, _)| rank);
                    let cause = format!(
                        "axis {to_axis} of the outputs adds up to {total}, but the whole array is {whole}"
                    );
                    return Err(Misfit(choosers.collect(), cause));
                }
                slabs(&whole, (from_axis, have), (to_axis, want))
            }
            Self::Reshape { ref shape } => {
                let target =
                    reshaped(&whole, shape).map_err(|cause| Misfit(ranks().collect(), cause))?;
                let flat = |row: u64| move |rows: Range<u64>| rows.start * row..rows.end * row;
                let have = have.into_iter().map(flat(whole.row().elements())).collect();
                let want = blocks(target.rows()).map(flat(target.row().elements())).collect();
                let Resolved { routes, .. } = slabs(
                    &ArraySpec::new(whole.element.clone(), &[whole.elements()]),
                    (0, have),
                    (0, want),
                );
                let outputs = blocks(target.rows())
                    .map(|rows| Some(target.with_length(0, rows.end - rows.start)));
                Resolved { routes, outputs: outputs.collect() }
            }
        };
        if let Self::Gather { root } = *self {
            ranks()
                .filter(|rank| *rank != root)
                .for_each(|rank| resolved.outputs[rank.index()] = None);
        }
        let misfit = |rank: Rank| {
            let out = shards[rank.index()].out.as_ref()?;
            let result = resolved.outputs[rank.index()].as_ref()?;
            (out != result).then(|| format!("out is {out}, but the result is {result}"))
        };
        match ranks().find_map(misfit) {
            Some(cause) => {
                Err(Misfit(ranks().filter(|rank| misfit(*rank).is_some()).collect(), cause))
            }
            None => Ok(resolved),
        }
    }
}

fn slabs(
    whole: &ArraySpec,
    from: (usize, Vec<Range<u64>>),
    to: (usize, Vec<Range<u64>>),
) -> Resolved {
    let outputs =
        to.1.iter().map(|range| Some(whole.with_length(to.0, range.end - range.start))).collect();
    let [from, to] = [from, to].map(|(axis, ranges)| Shards { axis, ranges });
    let routes = Routes::Slabs {
        shape: whole.shape.to_vec(),
        element_bytes: whole.element.bytes() as u64,
        from,
        to,
    };
    Resolved { routes, outputs }
}

fn by_counts(template: &ArraySpec, shards: &[Shard]) -> Result<Resolved, Misfit> {
    let size = shards.len() as u32;
    let mut cuts = Vec::new();
    let mut received = vec![0; shards.len()];
    let mut from_equal_parts = 0;
    for (rank, shard) in (0..).map(Rank).zip(shards) {
        let how = Movement::Alltoall { counts: shard.counts.clone() };
        let checked = how.check(Some(&template.with_length(0, shard.len)), None, rank, size);
        checked.map_err(|fault| Misfit(vec![rank], fault.detail))?;
        match &shard.counts {
            Some(counts) => {
                received.iter_mut().zip(counts).for_each(|(total, count)| *total += count)
            }
            None => from_equal_parts += shard.len / u64::from(size),
        }
        let ends =
            |counts: &Vec<u64>| end_to_end(counts.iter().copied()).into_iter().map(|run| run.end);
        cuts.push(
            shard.counts.as_ref().map(|counts| [0].into_iter().chain(ends(counts)).collect()),
        );
    }
    let outputs = received
        .iter()
        .map(|rows| Some(template.with_length(0, rows + from_equal_parts)))
        .collect();
    let rows = shards.iter().map(|shard| shard.len).collect();
    Ok(Resolved { routes: Routes::Rows { row_bytes: template.row().bytes(), rows, cuts }, outputs })
}

fn reshaped(whole: &ArraySpec, shape: &[i64]) -> Result<ArraySpec, String> {
    let known: u64 = shape.iter().map(|len| len.unsigned_abs()).product();
    let length = |len: &i64| u64::try_from(*len).ok().or(whole.elements().checked_div(known));
    let lengths: Option<Vec<u64>> = shape.iter().map(length).collect();
    let target = lengths.map(|lengths| ArraySpec::new(whole.element.clone(), &lengths));
    target.filter(|target| target.elements() == whole.elements()).ok_or_else(|| {
        format!(
            "the shards make {whole}, with {} elements, which do not fill the shape [{}]",
            whole.elements(),
            list(shape)
        )
    })
}
