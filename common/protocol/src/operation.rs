//! What a rank can ask for. The HTTP API and the sessions both produce these values.

use std::{fmt, ops::Range};

use paceline_core::{
    ArraySpec, Compression, DType, Invalid, Method, Op, Rank, RankSet, list, schedule,
};
use serde::{Deserialize, Serialize};

use crate::{
    Fault, Movement,
    arguments::{check_counts, rank_argument},
    checkpoint, limits,
};

/// Ranks in arguments count within the group.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Asks for this rank's view of a group in the current epoch, waiting for the first epoch.
    Join,
    /// Asks for the world of a newer epoch.
    Regroup,
    Barrier,
    Reduce {
        array: ArraySpec,
        method: Method,
        to: Target,
    },
    /// A rank other than the root need not know the array.
    Broadcast {
        root: Rank,
        array: Option<ArraySpec>,
    },
    /// `out` is set by a rank that has already made its output.
    Move {
        how: Movement,
        array: Option<ArraySpec>,
        out: Option<ArraySpec>,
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
    Agree {
        flag: bool,
    },
    /// `Save` and `Load` belong to no group, and work in any epoch and between epochs.
    Save {
        key: String,
        array: ArraySpec,
    },
    /// `array` is set by a rank that has already made its output.
    Load {
        key: String,
        array: Option<ArraySpec>,
    },
    /// Makes a group of these ranks, in this order, and waits for nobody. Frames for a group that
    /// a pod lacks are dropped, so the members must learn that all have made it before they use it.
    /// They share a `token` that no other group of theirs has had.
    Form {
        ranks: Vec<Rank>,
        token: u64,
    },
    Checkpoint(checkpoint::Call),
}

/// Who gets the result of a reduction.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    All,
    Root(Rank),
    /// Each rank its block of axis 0, as `numpy.array_split` cuts it.
    Blocks,
    /// Each rank this many rows.
    Rows(Vec<u64>),
}

impl Target {
    /// Which of the result's `rows` rows a rank gets.
    pub fn rows(&self, rows: u64, rank: Rank, size: u32) -> Range<u64> {
        match self {
            Self::Root(root) if *root != rank => 0..0,
            Self::All | Self::Root(_) => 0..rows,
            Self::Blocks => schedule::block(rows, size.into(), rank.0.into()),
            Self::Rows(counts) => {
                let start = counts[..rank.index()].iter().sum();
                start..start + counts[rank.index()]
            }
        }
    }

    /// What a rank gets of the reduction of `array`.
    pub fn output(&self, array: &ArraySpec, rank: Rank, size: u32) -> Option<ArraySpec> {
        match self {
            Self::Root(root) if *root != rank => None,
            Self::All | Self::Root(_) => Some(array.clone()),
            Self::Blocks | Self::Rows(_) => {
                let rows = self.rows(array.rows(), rank, size);
                Some(array.row().stacked(rows.end - rows.start))
            }
        }
    }
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Join => "connect",
            Self::Regroup => "regroup",
            Self::Barrier => "barrier",
            Self::Reduce { to: Target::All, .. } => "allreduce",
            Self::Reduce { to: Target::Root(_), .. } => "reduce",
            Self::Reduce { .. } => "reduce_scatter",
            Self::Broadcast { .. } => "broadcast",
            Self::Move { how, .. } => how.name(),
            Self::Split { .. } => "split",
            Self::Send { .. } => "send",
            Self::Recv { .. } => "recv",
            Self::Agree { .. } => "agree",
            Self::Save { .. } => "save",
            Self::Load { .. } => "load",
            Self::Form { .. } => "new_group",
            Self::Checkpoint(_) => "checkpoint",
        }
    }

    /// The array that the call names: its input, or else its output.
    pub fn array(&self) -> Option<&ArraySpec> {
        match self {
            Self::Reduce { array, .. } | Self::Send { array, .. } | Self::Save { array, .. } => {
                Some(array)
            }
            Self::Broadcast { array, .. }
            | Self::Move { array, .. }
            | Self::Recv { array, .. }
            | Self::Load { array, .. } => array.as_ref(),
            Self::Join
            | Self::Regroup
            | Self::Barrier
            | Self::Split { .. }
            | Self::Form { .. }
            | Self::Checkpoint(_)
            | Self::Agree { .. } => None,
        }
    }

    /// The type of a reduction's input, if that can hold a NaN.
    pub fn reduced_floats(&self) -> Option<DType> {
        let Self::Reduce { array, .. } = self else { return None };
        array.element.number().ok().filter(|dtype| dtype.is_float() || dtype.is_complex())
    }

    /// The array in which a compressed reduction can keep its errors of rounding.
    pub fn residual(&self) -> Result<ArraySpec, Invalid> {
        if let Self::Reduce { array, method, .. } = self
            && method.compress != Compression::None
            && matches!(method.op, Op::Sum | Op::Mean)
            && let Ok(DType::Float32 | DType::Float16 | DType::BFloat16) = array.element.number()
        {
            return Ok(ArraySpec::new(DType::Float32, &array.shape));
        }
        Err(Invalid(format!(
            "residual is for a compressed sum or mean of float32, float16 or bfloat16, not for {self}"
        )))
    }

    /// Whether the call is matched with those of the group's other ranks by its place in an order.
    pub fn is_collective(&self) -> bool {
        let is_own = matches!(self, Self::Join | Self::Form { .. }) || self.is_private();
        !is_own && !matches!(self, Self::Send { .. } | Self::Recv { .. } | Self::Checkpoint(_))
    }

    /// Whether it involves only the caller and its sidecar. A refusal of such a call is not counted
    /// in any group.
    pub fn is_private(&self) -> bool {
        use checkpoint::Call::{Locate, Reserve, Resume, Zone};
        matches!(
            self,
            Self::Save { .. }
                | Self::Load { .. }
                | Self::Checkpoint(Reserve { .. } | Resume(_) | Locate | Zone)
        )
    }

    /// The array that `rank` puts in.
    pub fn input(&self, rank: Rank) -> Option<&ArraySpec> {
        match self {
            Self::Broadcast { root, .. } if *root != rank => None,
            Self::Recv { .. } | Self::Load { .. } => None,
            _ => self.array(),
        }
    }

    /// The array that comes out, where the caller knows it beforehand. The call must be checked.
    pub fn output(&self, rank: Rank, size: u32) -> Option<ArraySpec> {
        match self {
            Self::Reduce { array, to, .. } => to.output(array, rank, size),
            Self::Move { out, .. } => out.clone(),
            Self::Send { .. } | Self::Save { .. } => None,
            _ => self.array().cloned(),
        }
    }

    /// Whether each chunk of the output is written only after that chunk of the input was read.
    pub fn works_in_place(&self) -> bool {
        matches!(
            self,
            Self::Reduce { to: Target::All | Target::Root(_), .. } | Self::Broadcast { .. }
        )
    }

    /// Refuses what is wrong whatever the other ranks do.
    pub fn check(&self, rank: Rank, size: u32) -> Result<(), Fault> {
        let in_group = |name, rank: &Rank| rank_argument(name, rank.0, size).map(drop);
        self.array().map_or(Ok(()), ArraySpec::check)?;
        match self {
            Self::Reduce { array, method, to } => {
                method.check(array.element.number()?)?;
                match to {
                    Target::Root(root) => in_group("root", root),
                    Target::Rows(counts) => check_counts(counts, array.rows(), size),
                    Target::All | Target::Blocks => Ok(()),
                }
            }
            Self::Move { how, array, out } => how.check(array.as_ref(), out.as_ref(), rank, size),
            Self::Broadcast { root, array: None } if *root == rank => {
                Err(Fault::usage("the root of a broadcast must give an array"))
            }
            Self::Broadcast { root, .. } => in_group("root", root),
            Self::Form { ranks, .. } => {
                ranks.iter().try_for_each(|rank| in_group("a member", rank))?;
                let members: RankSet = ranks.iter().copied().collect();
                if members.len() != ranks.len() || !members.contains(rank) {
                    return Err(Fault::usage(
                        "a group's members must differ, and include the caller",
                    ));
                }
                Ok(())
            }
            Self::Send { dst, .. } => in_group("dst", dst),
            Self::Recv { src: Some(src), .. } => in_group("src", src),
            Self::Save { key, .. } | Self::Load { key, .. } => check_key(key),
            Self::Checkpoint(call) => call.key().map_or(Ok(()), |key| check_key(key)),
            _ => Ok(()),
        }
    }

    /// The arguments after the array, as their user wrote them.
    fn arguments(&self) -> Option<String> {
        match self {
            Self::Reduce { method, to: Target::Root(root), .. } => {
                Some(format!("{method}, root={root}"))
            }
            Self::Reduce { method, .. } => Some(method.to_string()),
            Self::Broadcast { root, .. } => Some(format!("root={root}")),
            Self::Move { how, .. } => how.arguments(),
            Self::Send { dst, tag, .. } => Some(format!("dst={dst}, tag={tag}")),
            Self::Recv { src: Some(src), tag, .. } => Some(format!("src={src}, tag={tag}")),
            Self::Recv { src: None, tag, .. } => Some(format!("src=any, tag={tag}")),
            Self::Save { key, .. } | Self::Load { key, .. } => Some(format!("key={key:?}")),
            Self::Join
            | Self::Regroup
            | Self::Barrier
            | Self::Split { .. }
            | Self::Form { .. }
            | Self::Checkpoint(_)
            | Self::Agree { .. } => None,
        }
    }
}

fn check_key(key: &str) -> Result<(), Fault> {
    if key.len() > limits::KEY_BYTES {
        let limit = limits::KEY_BYTES;
        return Err(Fault::limit(format!("a key has at most {limit} bytes, not {}", key.len())));
    }
    Ok(())
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arguments = self.array().map(ArraySpec::to_string).into_iter().chain(self.arguments());
        write!(f, "{}({})", self.name(), list(arguments))
    }
}
