//! The parts of a small job.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use paceline_core::{ArraySpec, Compression, DType, Method, Op, PodIndex, Rank};
use paceline_engine::{Call, CallId, ClientId, Config, Engine, Input, Output};
use paceline_protocol::{
    Epoch, GroupId, LocalRank, Movement, Operation, Remarks, Target,
    checkpoint::{self, Resumption},
    roster::{Member, PublicKey, Roster},
};

pub const RANKS_PER_POD: u32 = 2;
const ARRAY_BYTES: usize = 1 << 20;
static ZEROS: [u8; ARRAY_BYTES] = [0; ARRAY_BYTES];

pub fn member(pod: u32) -> Member {
    let name = pod.to_string();
    let node = "node".into();
    let address = [10, 0, 0, 1].into();
    let key = PublicKey([pod as u8; 32]);
    Member { index: PodIndex(pod), name, node, zone: String::new(), address, ports: vec![1], key }
}

pub fn roster(pods: u32) -> Arc<Roster> {
    let members = (0..pods).map(member).collect();
    Arc::new(Roster {
        epoch: Epoch(1),
        ranks_per_pod: RANKS_PER_POD,
        restarts: 0,
        members,
        milestone: None,
        resumption: None,
    })
}

pub fn engine(now: Instant) -> Engine {
    let config = Config {
        ranks_per_pod: RANKS_PER_POD,
        timeout: Duration::from_secs(2),
        peer_timeout: None,
        max_saved_bytes: ARRAY_BYTES as u64,
        records: true,
    };
    Engine::new(config, now)
}

/// Makes a call as the HTTP API does, with zeros for its input.
pub fn call(number: u64, rank: Rank, group: GroupId, operation: &Operation) -> Call {
    let zeros = operation.input(rank).and_then(|array| ZEROS.get(..array.bytes() as usize));
    let output = match operation {
        _ if has_no_output(operation) => Output::Nothing,
        _ => Output::Returned { reserve: Box::new(|bytes| bytes <= ARRAY_BYTES as u64) },
    };
    Call {
        id: CallId { client: ClientId(number), number },
        local_rank: LocalRank(rank.0 % RANKS_PER_POD),
        epoch: None,
        group,
        operation: operation.clone(),
        remarks: Remarks::default(),
        timeout: None,
        input: zeros.map_or(Input::Nothing, |zeros| Input::Owned(Bytes::from_static(zeros))),
        output,
        offers: false,
        not_finite: false,
        residual: None,
    }
}

pub fn has_no_output(operation: &Operation) -> bool {
    match operation {
        Operation::Checkpoint(call) => *call != checkpoint::Call::Locate,
        other => matches!(other, Operation::Send { .. } | Operation::Save { .. }),
    }
}

/// The calls of a checkpoint in which rank 0 keeps a copy of these bytes of `src`'s part. The part
/// is freed while that copy may still be moving.
pub fn checkpoint(src: Rank, offset: u64, bytes: u64) -> [Operation; 7] {
    use checkpoint::Call::{Locate, Recv, Reserve, Resume, Send};
    let reserve = |key: &str, bytes| Reserve { key: key.into(), bytes };
    [
        Resume(Resumption::Cold),
        Locate,
        reserve("part", 100_000),
        reserve("copy", bytes),
        Recv { key: "copy".into(), bytes, src, tag: 1 },
        Send { key: "part".into(), offset, bytes, dst: Rank(0), tag: 1 },
        reserve("part", 0),
    ]
    .map(Operation::Checkpoint)
}

/// Every kind of call that all ranks can make alike, with small arrays and with larger ones.
pub fn operations() -> Vec<Operation> {
    let mut all = vec![
        Operation::Barrier,
        Operation::Agree { flag: false },
        Operation::Split { color: Some(1), key: None },
    ];
    for columns in [2, 1500] {
        let array = ArraySpec::new(DType::Float32, &[6, columns]);
        let reduce = |method, to| Operation::Reduce { array: array.clone(), method, to };
        let movements = [
            Movement::Allgather,
            Movement::Gather { root: Rank(1) },
            Movement::Alltoall { counts: None },
            Movement::Redistribute { from_axis: 0, to_axis: 1 },
            Movement::Reshape { shape: vec![-1, 3] },
        ];
        all.extend(movements.map(|how| Operation::Move {
            how,
            array: Some(array.clone()),
            out: None,
        }));
        all.extend([
            reduce(Op::Sum.into(), Target::All),
            reduce(Method { compress: Compression::Int8, ..Op::Mean.into() }, Target::Blocks),
            reduce(Method { reproducible: true, ..Op::Max.into() }, Target::Root(Rank(1))),
            Operation::Broadcast { root: Rank(1), array: Some(array.clone()) },
            Operation::Save { key: "a".into(), array: array.clone() },
            Operation::Send { array, dst: Rank(0), tag: 0 },
        ]);
    }
    all
}

/// Returns the `Recv` for a `Send`, or the `Load` for a `Save`.
pub fn counterpart(operation: &Operation) -> Option<Operation> {
    match operation {
        Operation::Send { .. } => Some(Operation::Recv { src: None, tag: 0, array: None }),
        Operation::Save { key, .. } => Some(Operation::Load { key: key.clone(), array: None }),
        _ => None,
    }
}
