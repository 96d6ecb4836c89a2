//! Which calls NCCL can take, and the stages that each becomes. Nothing here touches a GPU.
//!
//! Between pods, each rank works with its *column*: the ranks in the same position of their pods.

use cudarc::nccl::sys::{ncclDataType_t as Type, ncclRedOp_t};
use paceline::{
    DType, Method, Op, Rank,
    raw::{
        ArraySpec, Destination, GroupInfo, Layout, Movement, Operation, Piece, Resolved, Target,
        View,
    },
};

/// What one rank gives to the network in one stage of an allreduce.
const STAGE_BYTES: usize = 8 << 20;

/// A reduction, as NCCL knows it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Arithmetic {
    pub element: Type,
    element_bytes: usize,
    pub op: ncclRedOp_t,
}

impl Arithmetic {
    /// `None` where NCCL lacks the type or the operator, or means something else by it.
    fn new(array: &ArraySpec, method: Method, ranks: u32) -> Option<Self> {
        let dtype = array.element.number().ok()?;
        let element = match dtype {
            DType::Int8 => Type::ncclInt8,
            DType::UInt8 => Type::ncclUint8,
            DType::Int32 => Type::ncclInt32,
            DType::UInt32 => Type::ncclUint32,
            DType::Int64 => Type::ncclInt64,
            DType::UInt64 => Type::ncclUint64,
            DType::Float16 => Type::ncclFloat16,
            DType::BFloat16 => Type::ncclBfloat16,
            DType::Float32 | DType::Complex64 => Type::ncclFloat32,
            DType::Float64 | DType::Complex128 => Type::ncclFloat64,
            _ => return None,
        };
        let rounds = dtype.is_float() || dtype.is_complex();
        let op = match method.op {
            _ if rounds && method.reproducible => return None,
            Op::Sum => ncclRedOp_t::ncclSum,
            Op::Prod if !dtype.is_complex() => ncclRedOp_t::ncclProd,
            // NCCL's minimum and maximum of floats drop a NaN.
            Op::Min if !rounds => ncclRedOp_t::ncclMin,
            Op::Max if !rounds => ncclRedOp_t::ncclMax,
            // It multiplies each input by 1 / ranks, in the input's type. That is exact only for a
            // power of two, and makes small values of `float16` vanish.
            Op::Mean if ranks.is_power_of_two() && dtype != DType::Float16 => ncclRedOp_t::ncclAvg,
            _ => return None,
        };
        Some(Self { element, element_bytes: dtype.bytes() >> u8::from(dtype.is_complex()), op })
    }

    pub fn count(self, run: Run) -> usize {
        run.bytes / self.element_bytes
    }
}

/// Device addresses. `bytes` is one rank's share, where a primitive has shares.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// Ranks count within the pod.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Primitive {
    AllReduce(Run, Arithmetic),
    Reduce(Run, Arithmetic, u32),
    ReduceScatter(Run, Arithmetic),
    AllGather(Run),
    Broadcast(Run, u32),
    Send(Run, u32),
    Recv(Run, u32),
}

impl Primitive {
    pub fn bytes(self) -> usize {
        let (Self::AllReduce(run, _)
        | Self::Reduce(run, ..)
        | Self::ReduceScatter(run, _)
        | Self::AllGather(run)
        | Self::Broadcast(run, _)
        | Self::Send(run, _)
        | Self::Recv(run, _)) = self;
        run.bytes
    }
}

/// A call of the column, with the address and layout of its input and output.
pub struct Crossing {
    pub operation: Operation,
    pub input: (usize, Layout),
    pub output: (usize, Layout),
}

/// Its three parts run one after another, and beside those of other stages.
#[derive(Default)]
pub struct Stage {
    pub before: Vec<Primitive>,
    pub across: Option<Crossing>,
    pub after: Vec<Primitive>,
}

/// Whether this rank could take the NCCL path. It does so only if all ranks say yes.
pub fn suits(
    group: &GroupInfo,
    operation: &Operation,
    input: Option<&View>,
    output: &Destination,
) -> bool {
    let place = Place::new(group);
    let views = || input.into_iter().chain(output.view());
    let is_on_gpu =
        views().count() > 0 && views().all(|view| view.device().is_some() && view.is_dense());
    is_on_gpu
        && match operation {
            Operation::Reduce { array, method, to } => {
                Arithmetic::new(array, *method, place.per_pod as u32).is_some()
                    && (place.pods == 1 || *to == Target::All || place.has_equal_blocks(array, to))
            }
            Operation::Move { how: Movement::Redistribute { .. }, .. } => false,
            Operation::Move { how: Movement::Allgather, array: Some(array), out: Some(out) }
                if place.pods > 1 =>
            {
                out.rows() == array.rows() * u64::from(group.size)
            }
            Operation::Move { .. } | Operation::Broadcast { array: Some(_), .. } => place.pods == 1,
            _ => false,
        }
}

#[derive(Clone, Copy)]
pub struct Place {
    pub rank: Rank,
    pub pods: usize,
    pub per_pod: usize,
    /// This rank's, within its pod.
    pub position: usize,
}

impl Place {
    pub fn new(group: &GroupInfo) -> Self {
        let rank = group.rank;
        let per_pod = group.ranks_per_pod.unwrap_or(1) as usize;
        Self {
            rank,
            pods: group.size as usize / per_pod,
            per_pod,
            position: rank.index() % per_pod,
        }
    }

    pub fn size(self) -> u32 {
        (self.pods * self.per_pod) as u32
    }

    fn has_equal_blocks(self, array: &ArraySpec, to: &Target) -> bool {
        match to {
            Target::Blocks => array.rows().is_multiple_of(self.size().into()),
            Target::Rows(counts) => counts.iter().all(|count| *count == counts[0]),
            Target::All | Target::Root(_) => false,
        }
    }

    /// The memory that `stages` needs besides input and output.
    pub fn scratch_bytes(self, operation: &Operation) -> usize {
        match operation {
            Operation::Reduce { array, to, .. } if self.pods > 1 && *to != Target::All => {
                array.bytes() as usize / self.per_pod
            }
            _ => 0,
        }
    }

    /// `operation` has passed `suits` and the check. `routes` is set for a movement inside one pod.
    /// `from` and `to` are the same, for a reduction in place, or lie apart.
    pub fn stages(
        self,
        operation: &Operation,
        routes: Option<&Resolved>,
        [from, to, scratch]: [usize; 3],
    ) -> Vec<Stage> {
        let run = Run { from, to, bytes: operation.array().map_or(0, ArraySpec::bytes) as usize };
        let inside = |before| vec![Stage { before, ..Stage::default() }];
        match (operation, routes) {
            (Operation::Broadcast { root, .. }, _) => {
                inside(vec![Primitive::Broadcast(run, root.0)])
            }
            (Operation::Reduce { array, method, to }, _) => {
                let how = Arithmetic::new(array, *method, self.per_pod as u32)
                    .expect("the call suits NCCL");
                match to {
                    _ if self.pods == 1 => inside(self.reduce_inside(array, to, run, how)),
                    Target::All => self.allreduce(array, *method, run, how),
                    _ => vec![self.reduce_scatter(array, *method, run, how, scratch)],
                }
            }
            (Operation::Move { how, .. }, Some(routes)) => {
                inside(self.move_inside(how, routes, run))
            }
            _ => vec![self.allgather(run)],
        }
    }

    fn reduce_inside(
        self,
        array: &ArraySpec,
        to: &Target,
        run: Run,
        how: Arithmetic,
    ) -> Vec<Primitive> {
        if *to == Target::All {
            return vec![Primitive::AllReduce(run, how)];
        }
        if self.has_equal_blocks(array, to) {
            return vec![Primitive::ReduceScatter(
                Run { bytes: run.bytes / self.per_pod, ..run },
                how,
            )];
        }
        let row_bytes = array.row().bytes() as usize;
        let block = |root| {
            let rows = to.rows(array.rows(), Rank(root), self.size());
            let start = rows.start as usize * row_bytes;
            let end = rows.end as usize * row_bytes;
            Primitive::Reduce(
                Run { from: run.from + start, to: run.to, bytes: end - start },
                how,
                root,
            )
        };
        (0..self.size()).map(block).collect()
    }

    fn move_inside(self, how: &Movement, resolved: &Resolved, run: Run) -> Vec<Primitive> {
        let pieces_for = |rank| resolved.routes.pieces_for(rank, self.size());
        if *how == Movement::Allgather
            && pieces_for(self.rank).all(|piece| piece.bytes as usize == run.bytes)
        {
            return vec![Primitive::AllGather(run)];
        }
        // These movements cut only the first axis, so each piece is one run.
        let locate = |piece: Piece| {
            let [from, to] =
                [piece.from, piece.to].map(|side| side.runs(0, 1).next().unwrap_or_default().start);
            Run { from: run.from + from, to: run.to + to, bytes: piece.bytes as usize }
        };
        let send = |to| Some(Primitive::Send(locate(pieces_for(Rank(to)).nth(self.position)?), to));
        let receives =
            pieces_for(self.rank).map(|piece| Primitive::Recv(locate(piece), piece.src.0));
        (0..self.size()).filter_map(send).chain(receives).collect()
    }

    /// Each stage leaves every rank one share of a part of the output, to reduce with its column.
    fn allreduce(self, array: &ArraySpec, method: Method, run: Run, how: Arithmetic) -> Vec<Stage> {
        let across = |at: usize, bytes: usize| {
            Some(reduction(array, method, Target::All, (at, bytes), (at, bytes)))
        };
        let even_bytes = run.bytes - run.bytes % (self.per_pod * array.element.bytes());
        let stage = |start: usize| {
            let bytes = STAGE_BYTES.min((even_bytes - start) / self.per_pod);
            let share = run.to + start + self.position * bytes;
            Stage {
                before: vec![Primitive::ReduceScatter(
                    Run { from: run.from + start, to: share, bytes },
                    how,
                )],
                across: across(share, bytes),
                after: vec![Primitive::AllGather(Run { from: share, to: run.to + start, bytes })],
            }
        };
        // Every column reduces the last few elements, in the same way.
        let rest = Run {
            from: run.from + even_bytes,
            to: run.to + even_bytes,
            bytes: run.bytes - even_bytes,
        };
        let rest = (rest.bytes > 0).then(|| Stage {
            before: vec![Primitive::AllReduce(rest, how)],
            across: across(rest.to, rest.bytes),
            after: Vec::new(),
        });
        (0..even_bytes).step_by(STAGE_BYTES * self.per_pod).map(stage).chain(rest).collect()
    }

    /// Each rank first gets its pod's sums of its column's blocks.
    fn reduce_scatter(
        self,
        array: &ArraySpec,
        method: Method,
        run: Run,
        how: Arithmetic,
        scratch: usize,
    ) -> Stage {
        let bytes = run.bytes / self.size() as usize;
        let blocks_of = |pod: usize| {
            let from = run.from + pod * self.per_pod * bytes;
            let to = scratch + pod * bytes;
            Primitive::ReduceScatter(Run { from, to, bytes }, how)
        };
        let across =
            reduction(array, method, Target::Blocks, (scratch, self.pods * bytes), (run.to, bytes));
        Stage {
            before: (0..self.pods).map(blocks_of).collect(),
            across: Some(across),
            after: Vec::new(),
        }
    }

    /// Each rank first gets its column's blocks, where they belong.
    fn allgather(self, Run { from, to, bytes }: Run) -> Stage {
        let pod_bytes = self.per_pod * bytes;
        let own = to + self.position * bytes;
        let spec = |bytes: usize| Some(ArraySpec::new(DType::UInt8, &[bytes as u64]));
        let across = Crossing {
            operation: Operation::Move {
                how: Movement::Allgather,
                array: spec(bytes),
                out: spec(self.pods * bytes),
            },
            input: (from, Layout::contiguous(bytes)),
            output: (own, Layout::strided(bytes, &[self.pods as u64], &[pod_bytes as isize])),
        };
        let blocks_of = |pod: usize| {
            Primitive::AllGather(Run {
                from: own + pod * pod_bytes,
                to: to + pod * pod_bytes,
                bytes,
            })
        };
        Stage {
            before: Vec::new(),
            across: Some(across),
            after: (0..self.pods).map(blocks_of).collect(),
        }
    }
}

/// `input` and `output` are each an address and a length in bytes.
fn reduction(
    like: &ArraySpec,
    method: Method,
    to: Target,
    input: (usize, usize),
    output: (usize, usize),
) -> Crossing {
    let array = ArraySpec::new(like.element.clone(), &[(input.1 / like.element.bytes()) as u64]);
    let [input, output] = [input, output].map(|(at, bytes)| (at, Layout::contiguous(bytes)));
    Crossing { operation: Operation::Reduce { array, method, to }, input, output }
}
