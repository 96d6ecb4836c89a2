//! The state of this pod's ranks and calls, for the tools.

use paceline_core::Rank;
use paceline_protocol::{
    Operation, Seq,
    insight::{OpenCall, PodState, RankState, TracedCall},
};

use crate::{
    call::Open,
    context::{Context, Life},
    group::Group,
    recorder::Record,
    world::World,
};

/// For a pod's ranks together, so that its state fits into one message to the coordinator.
const GROUPS_SHOWN: usize = 1024;
const OPEN_CALLS_SHOWN: usize = 256;
const CALL_BYTES: usize = 300;

pub fn state(cx: &Context, world: &World) -> PodState {
    let ranks = cx.local_ranks().map(|local| {
        let rank = Rank(cx.first_rank.0 + local.0);
        let oldest = |group: &Group| {
            let own = group.calls().filter(|open| open.call.local_rank == local);
            own.min_by_key(|open| open.began()).map(|open| describe(cx, group, open))
        };
        let mut open: Vec<OpenCall> = world.groups.values().filter_map(oldest).collect();
        open.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        open.truncate(OPEN_CALLS_SHOWN / cx.ranks.len());
        let tallies = world.groups.values().filter_map(|group| group.tally(rank));
        let made =
            tallies.filter(|tally| tally.next > Seq(0)).map(|tally| (tally.group, tally.next));
        RankState {
            rank,
            has_ended: cx.ranks[local.index()].life == Life::Ended,
            open,
            made: made.take(GROUPS_SHOWN / cx.ranks.len()).collect(),
            periods: cx.recorder.ranks[local.index()].periods,
        }
    });
    let verdict = world.faults().next().map(|fault| fault.detail.clone());
    PodState {
        pod: Some(cx.pod),
        epoch: cx.epoch,
        verdict,
        ranks: ranks.collect(),
        ..PodState::default()
    }
}

fn describe(cx: &Context, group: &Group, open: &Open) -> OpenCall {
    let (members, operation) = (&group.members, &open.call.operation);
    let partners = match *operation {
        Operation::Send { dst: other, .. } | Operation::Recv { src: Some(other), .. } => {
            members.to_world([other])
        }
        _ => members.world_ranks.iter().copied().collect(),
    };
    let place =
        open.seq.map_or_else(|| format!("in {}", members.name()), |seq| members.name_call(seq));
    let mut call = format!("{operation}{}, {place}", open.call.remarks);
    call.truncate(call.floor_char_boundary(CALL_BYTES));
    let (seconds, has_stopped) = ((cx.now - open.began()).as_secs_f64(), cx.has_stopped(open));
    let is_moving = open.moving_since.is_some();
    OpenCall { is_moving, call, group: members.id, seq: open.seq, partners, seconds, has_stopped }
}

/// At most `most` finished calls of each rank, and its oldest open ones.
pub fn trace(cx: &Context, world: Option<&World>, now_us: u64, most: usize) -> Vec<TracedCall> {
    let logs = cx.recorder.ranks.iter();
    let finished =
        logs.flat_map(|log| log.records.iter().skip(log.records.len().saturating_sub(most)));
    let open = world.into_iter().flat_map(World::calls).take(OPEN_CALLS_SHOWN.min(most));
    let open = open.map(|open| Record::new(open, cx.place(open), cx.now).traced(cx.now, now_us));
    finished.map(|record| record.traced(cx.now, now_us)).chain(open).collect()
}
