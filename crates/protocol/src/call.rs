//! What a rank can ask for, and what it gets back. Both of the sidecar's doors use these values.

use std::{fmt, time::Duration};

use bytes::Bytes;
use paceline_core::{ArraySpec, Op, PodIndex, Rank, number};
use serde::{Deserialize, Serialize};

use crate::{Fault, limits};

number! {
    /// Counts the job's memberships, from 1.
    Epoch(u64)
}

number! {
    /// Counts the collectives of one group, from 0.
    Seq(u64)
}

number! {
    /// A rank's position in its pod.
    LocalRank(u32)
}

number! {
    /// Names a group. All members derive it from the call that made the group.
    GroupId(u64)
}

impl GroupId {
    pub const WORLD: Self = Self(0);
}

impl Seq {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl LocalRank {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Ranks in arguments count within the group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Asks for this rank's view of a group in the current epoch, waiting for the first epoch.
    Join,
    /// Asks for the world of a newer epoch.
    Regroup,
    Barrier,
    Allreduce {
        array: ArraySpec,
        op: Op,
    },
    /// A rank other than the root need not know the array.
    Broadcast {
        root: Rank,
        array: Option<ArraySpec>,
    },
    /// `out_rows` is set by a rank that has already made its output.
    Allgather {
        array: ArraySpec,
        out_rows: Option<u64>,
    },
    Split {
        color: Option<i64>,
        key: Option<i64>,
    },
    Send {
        array: ArraySpec,
        dst: Rank,
        tag: i64,
    },
    /// No `src` means any sender; `array` is set by a rank that has already made its output.
    Recv {
        src: Option<Rank>,
        tag: i64,
        array: Option<ArraySpec>,
    },
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Join => "connect",
            Self::Regroup => "regroup",
            Self::Barrier => "barrier",
            Self::Allreduce { .. } => "allreduce",
            Self::Broadcast { .. } => "broadcast",
            Self::Allgather { .. } => "allgather",
            Self::Split { .. } => "split",
            Self::Send { .. } => "send",
            Self::Recv { .. } => "recv",
        }
    }

    /// The array that the call names, be it an input or an output.
    pub fn array(&self) -> Option<&ArraySpec> {
        match self {
            Self::Allreduce { array, .. }
            | Self::Allgather { array, .. }
            | Self::Send { array, .. } => Some(array),
            Self::Broadcast { array, .. } | Self::Recv { array, .. } => array.as_ref(),
            Self::Join | Self::Regroup | Self::Barrier | Self::Split { .. } => None,
        }
    }

    /// The array that `rank` puts in.
    pub fn input(&self, rank: Rank) -> Option<&ArraySpec> {
        match self {
            Self::Broadcast { root, .. } if *root != rank => None,
            Self::Recv { .. } => None,
            _ => self.array(),
        }
    }

    /// The array that comes out, where the caller knows it beforehand.
    pub fn output(&self) -> Option<ArraySpec> {
        match self {
            Self::Allgather { array, out_rows } => out_rows.map(|rows| array.row().stacked(rows)),
            Self::Send { .. } => None,
            _ => self.array().cloned(),
        }
    }

    /// Refuses what is wrong whatever the other ranks do.
    pub fn check(&self, rank: Rank, size: u32, label: Option<&str>) -> Result<(), Fault> {
        if let Some(bytes) = label.map(str::len).filter(|bytes| *bytes > limits::LABEL_BYTES) {
            let limit = limits::LABEL_BYTES;
            return Err(Fault::limit(format!("a label has at most {limit} bytes, not {bytes}")));
        }
        self.array().map_or(Ok(()), ArraySpec::check)?;
        match self {
            Self::Allreduce { array, op } => Ok(op.check(array.element.number()?)?),
            Self::Allgather { .. } => {
                Ok(self.output().as_ref().map_or(Ok(()), ArraySpec::check)?)
            }
            Self::Broadcast { root, array: None } if *root == rank => {
                Err(Fault::usage("the root of a broadcast must give an array"))
            }
            Self::Broadcast { root, .. } => Self::rank_argument("root", root.0, size).map(drop),
            Self::Send { dst, .. } => Self::rank_argument("dst", dst.0, size).map(drop),
            Self::Recv { src: Some(src), .. } => Self::rank_argument("src", src.0, size).map(drop),
            _ => Ok(()),
        }
    }

    /// Reads the argument `name` as a rank of a group of `size`.
    pub fn rank_argument<T>(name: &str, value: T, size: u32) -> Result<Rank, Fault>
    where
        T: TryInto<u32> + fmt::Display + Copy,
    {
        value.try_into().ok().filter(|rank| *rank < size).map(Rank).ok_or_else(|| {
            Fault::usage(format!("{name} must be a rank from 0 to {}, not {value}", size - 1))
        })
    }
}

/// The call as its user wrote it.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = match self {
            Self::Allreduce { op, .. } => Some(format!("op={op}")),
            Self::Broadcast { root, .. } => Some(format!("root={root}")),
            Self::Send { dst, tag, .. } => Some(format!("dst={dst}, tag={tag}")),
            Self::Recv { src: Some(src), tag, .. } => Some(format!("src={src}, tag={tag}")),
            Self::Recv { src: None, tag, .. } => Some(format!("src=any, tag={tag}")),
            _ => None,
        };
        let arguments = self.array().map(ArraySpec::to_string).into_iter().chain(named);
        write!(f, "{}({})", self.name(), paceline_core::list(arguments))
    }
}

/// One rank's view of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupInfo {
    pub epoch: Epoch,
    pub id: GroupId,
    pub rank: Rank,
    pub size: u32,
    pub pod: PodIndex,
    pub local_rank: LocalRank,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Nothing,
    Array {
        array: ArraySpec,
        /// Set by `recv`.
        sender: Option<Rank>,
        /// The bytes, unless they have already been put in place.
        data: Option<Bytes>,
    },
    Group(GroupInfo),
}

pub fn timeout_from_seconds(seconds: f64) -> Result<Duration, Fault> {
    if seconds > 0.0 {
        Ok(Duration::from_secs_f64(seconds.min(limits::TIMEOUT.as_secs_f64())))
    } else {
        Err(Fault::usage(format!("timeout must be a number of seconds above 0, not {seconds}")))
    }
}
