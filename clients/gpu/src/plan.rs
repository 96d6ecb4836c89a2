//! Which calls a team can take, and the stages that each becomes. Nothing here touches a GPU.
//!
//! Between pods, each rank works with its *column*: the ranks in the same position of their pods.
//! A call that NCCL has no part in is planned as if every rank were a pod.

use std::ops::Range;

use cudarc::nccl::sys::{ncclDataType_t as Type, ncclRedOp_t};
use paceline::{
    DType, Method, Op, Rank,
    raw::{ArraySpec, Destination, GroupInfo, Movement, Operation, Piece, Resolved, Target, View},
};

use crate::crossing::{self, Crossing, Side};

/// A team costs a call two more round trips. Larger copies save less than that below this size.
const LEAST_CROSSING_BYTES: usize = 1 << 20;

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

/// Its three parts run one after another, and beside those of other stages.
#[derive(Default)]
pub struct Stage {
    pub before: Vec<Primitive>,
    pub across: Option<Crossing>,
    pub after: Vec<Primitive>,
}

impl From<Crossing> for Stage {
    fn from(crossing: Crossing) -> Self {
        Self { across: Some(crossing), ..Self::default() }
    }
}

/// Whether this rank could give a call to its team. That happens only if all ranks say yes.
pub fn suits(
    group: &GroupInfo,
    operation: &Operation,
    input: Option<&View>,
    output: &Destination,
    may_have_nccl: bool,
    runs_ahead: bool,
) -> bool {
    let views = || input.into_iter().chain(output.view());
    let is_on_gpu =
        views().count() > 0 && views().all(|view| view.device().is_some() && view.is_dense());
    let gains = runs_ahead || views().any(|view| view.bytes() >= LEAST_CROSSING_BYTES);
    let has_output = !matches!(output, Destination::New);
    is_on_gpu
        && ((may_have_nccl && suits_nccl(group, operation))
            || (gains && has_output && can_cross(group, operation)))
}

/// Whether NCCL can do the call's work inside each pod. All ranks that offer a call agree on this.
pub fn suits_nccl(group: &GroupInfo, operation: &Operation) -> bool {
    let place = Place::new(group);
    let is_inside = place.pods == 1;
    place.per_pod > 1
        && match operation {
            Operation::Reduce { array, method, .. } => {
                Arithmetic::new(array, *method, place.per_pod as u32).is_some()
                    && (is_inside || can_cross(group, operation))
            }
            Operation::Move { how: Movement::Redistribute { .. }, .. } => false,
            Operation::Move { .. } => is_inside || can_cross(group, operation),
            Operation::Broadcast { array: Some(_), .. } => is_inside,
            _ => false,
        }
}

/// Whether the call can be cut into crossings.
pub fn can_cross(group: &GroupInfo, operation: &Operation) -> bool {
    match operation {
        Operation::Reduce { array, to, .. } => {
            *to == Target::All || Place::new(group).has_equal_blocks(array, to)
        }
        Operation::Move { how: Movement::Allgather, array: Some(array), out: Some(out) } => {
            out.rows() == array.rows() * u64::from(group.size)
        }
        Operation::Broadcast { array, .. } => array.is_some(),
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

/// The memory that a call needs on the GPU besides its arrays, in bytes and in this order.
#[derive(Default)]
pub struct Scratch {
    /// NCCL takes one run of memory, so the arrays of a fused call are packed into one.
    pub input: usize,
    pub output: usize,
    /// The pod's sums of the column's blocks, in a reduce-scatter between pods.
    pub sums: usize,
    /// The packed input is reduced in place.
    pub is_in_place: bool,
}

impl Scratch {
    /// Each part starts at a multiple of this, as NCCL's fastest loads need.
    const ALIGNMENT: usize = 256;

    pub fn offsets(&self) -> [usize; 3] {
        let output = self.input.next_multiple_of(Self::ALIGNMENT);
        let sums = output + self.output.next_multiple_of(Self::ALIGNMENT);
        [0, if self.is_in_place { 0 } else { output }, sums]
    }

    pub fn bytes(&self) -> usize {
        self.offsets()[2] + self.sums
    }
}

impl Place {
    pub fn new(group: &GroupInfo) -> Self {
        Self::in_pods_of(group.ranks_per_pod.unwrap_or(1), group)
    }

    pub fn without_nccl(group: &GroupInfo) -> Self {
        Self::in_pods_of(1, group)
    }

    fn in_pods_of(ranks: u32, group: &GroupInfo) -> Self {
        let rank = group.rank;
        let per_pod = ranks as usize;
        let pods = group.size as usize / per_pod;
        Self { rank, pods, per_pod, position: rank.index() % per_pod }
    }

    pub fn size(self) -> u32 {
        (self.pods * self.per_pod) as u32
    }

    pub fn has_nccl(self) -> bool {
        self.per_pod > 1
    }

    fn stage_bytes(self) -> usize {
        crossing::stage_bytes(self.size())
    }

    fn has_equal_blocks(self, array: &ArraySpec, to: &Target) -> bool {
        match to {
            Target::Blocks => array.rows().is_multiple_of(self.size().into()),
            Target::Rows(counts) => counts.iter().all(|count| *count == counts[0]),
            Target::All | Target::Root(_) => false,
        }
    }

    pub fn scratch(
        self,
        operation: &Operation,
        input: Option<&View>,
        output: &Destination,
    ) -> Scratch {
        let (Operation::Reduce { array, to, .. }, true) = (operation, self.has_nccl()) else {
            return Scratch::default();
        };
        let packed = |view: Option<&View>| {
            view.filter(|view| view.contiguous().is_none()).map_or(0, View::bytes)
        };
        let [input, output] = [input, output.view()].map(packed);
        let is_in_place = *to == Target::All && input > 0 && output > 0;
        let has_sums = self.pods > 1 && *to != Target::All;
        Scratch {
            input,
            output: if is_in_place { 0 } else { output },
            sums: if has_sums { array.bytes() as usize / self.per_pod } else { 0 },
            is_in_place,
        }
    }

    /// `operation` has passed `suits` and the check. `routes` is set for a movement inside one pod.
    /// The addresses are for NCCL. `from` and `to` lie apart, unless the call is in place.
    pub fn stages(
        self,
        operation: &Operation,
        routes: Option<&Resolved>,
        [from, to, sums]: [usize; 3],
    ) -> Vec<Stage> {
        let run = Run { from, to, bytes: operation.array().map_or(0, ArraySpec::bytes) as usize };
        let inside = |before| vec![Stage { before, ..Stage::default() }];
        match (operation, routes) {
            (Operation::Broadcast { root, .. }, _) if self.has_nccl() => {
                inside(vec![Primitive::Broadcast(run, root.0)])
            }
            (Operation::Broadcast { root, .. }, _) => {
                let part = |part| Crossing::broadcast(*root, self.rank, part).into();
                crossing::parts(run.bytes, self.stage_bytes()).map(part).collect()
            }
            (Operation::Reduce { array, method, to }, _) => {
                let how = self.has_nccl().then(|| {
                    Arithmetic::new(array, *method, self.per_pod as u32).expect("it suits NCCL")
                });
                match (to, how) {
                    (_, Some(how)) if self.pods == 1 => {
                        inside(self.reduce_inside(array, to, run, how))
                    }
                    (Target::All, Some(how)) => self.allreduce(array, *method, run, how),
                    (Target::All, None) => {
                        let part = |part| Crossing::allreduce(array, *method, Side::Input, part);
                        let parts = crossing::parts(run.bytes, self.stage_bytes());
                        parts.map(part).map(Stage::from).collect()
                    }
                    _ => self.reduce_scatter(array, *method, run, how, sums),
                }
            }
            (Operation::Move { how, .. }, Some(routes)) if self.has_nccl() => {
                inside(self.move_inside(how, routes, run))
            }
            _ => self.allgather(run),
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
        let across = |start: usize, bytes: usize| {
            Some(Crossing::allreduce(array, method, Side::Output, start..start + bytes))
        };
        let even_bytes = run.bytes - run.bytes % (self.per_pod * array.element.bytes());
        let stage = |part: Range<usize>| {
            let bytes = part.len() / self.per_pod;
            let offset = part.start + self.position * bytes;
            let share = run.to + offset;
            let scatter = Run { from: run.from + part.start, to: share, bytes };
            let gather = Run { from: share, to: run.to + part.start, bytes };
            Stage {
                before: vec![Primitive::ReduceScatter(scatter, how)],
                across: across(offset, bytes),
                after: vec![Primitive::AllGather(gather)],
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
            across: across(even_bytes, rest.bytes),
            after: Vec::new(),
        });
        let parts = crossing::parts(even_bytes, self.stage_bytes() * self.per_pod);
        parts.map(stage).chain(rest).collect()
    }

    /// The parts of a block of which a stage takes one from each of the column's ranks.
    fn parts_of_block(self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        // That is a multiple of every element's size.
        crossing::parts(bytes, self.stage_bytes() / self.pods / 64 * 64)
    }

    /// With NCCL, each rank first gets its pod's sums of its column's blocks.
    fn reduce_scatter(
        self,
        array: &ArraySpec,
        method: Method,
        run: Run,
        how: Option<Arithmetic>,
        sums: usize,
    ) -> Vec<Stage> {
        let bytes = run.bytes / self.size() as usize;
        let source = if how.is_some() { Side::Sums } else { Side::Input };
        let part = |part| Crossing::reduce_scatter(array, method, source, part, self.pods, bytes);
        let mut stages: Vec<_> = self.parts_of_block(bytes).map(part).map(Stage::from).collect();
        if let Some((first, how)) = stages.first_mut().zip(how) {
            let blocks_of = |pod: usize| {
                let from = run.from + pod * self.per_pod * bytes;
                Primitive::ReduceScatter(Run { from, to: sums + pod * bytes, bytes }, how)
            };
            first.before = (0..self.pods).map(blocks_of).collect();
        }
        stages
    }

    /// Each rank first gets its column's blocks, where they belong.
    fn allgather(self, Run { to, bytes, .. }: Run) -> Vec<Stage> {
        let pod_bytes = self.per_pod * bytes;
        let own = self.position * bytes;
        let pod = self.rank.index() / self.per_pod;
        let part = |part| Crossing::allgather(part, pod, self.pods, own, pod_bytes);
        let mut stages: Vec<_> = self.parts_of_block(bytes).map(part).map(Stage::from).collect();
        if let Some(last) = stages.last_mut().filter(|_| self.has_nccl()) {
            let blocks_of = |pod: usize| {
                let to = to + pod * pod_bytes;
                Primitive::AllGather(Run { from: to + own, to, bytes })
            };
            last.after = (0..self.pods).map(blocks_of).collect();
        }
        stages
    }
}
