//! The state of this pod's ranks and calls, for the tools.

use paceline_core::PodIndex;
use paceline_protocol::{
    Seq,
    insight::{OpenCall, PodState, RankState, TracedCall},
};

use crate::{
    calls::{Clients, Open, recorder::Record},
    groups::Group,
    lifecycle::Lifecycle,
    world::World,
};

/// These limits are for all of a pod's ranks together, so that its state fits into one message to
/// the coordinator.
const GROUPS_SHOWN: usize = 1024;
const OPEN_CALLS_SHOWN: usize = 256;
const CALL_BYTES: usize = 300;

pub fn state(clients: &Clients, lifecycle: &Lifecycle, world: &World, pod: PodIndex) -> PodState {
    let ranks = lifecycle.local_ranks().map(|local| {
        let (_, rank) = clients.place(local);
        let oldest = |group: &Group| {
            let own = group.calls().filter(|open| open.call.local_rank == local);
            own.min_by_key(|open| open.began()).map(|open| describe(clients, group, open))
        };
        let mut open: Vec<OpenCall> = world.groups().filter_map(oldest).collect();
        open.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        open.truncate(OPEN_CALLS_SHOWN / clients.ranks().len());
        let tallies = world.groups().filter_map(|group| group.tally(rank));
        let made =
            tallies.filter(|tally| tally.next > Seq(0)).map(|tally| (tally.group, tally.next));
        RankState {
            rank,
            has_ended: lifecycle.has_ended(local),
            open,
            made: made.take(GROUPS_SHOWN / clients.ranks().len()).collect(),
            periods: clients.recorder().ranks()[local.index()].periods,
            ..RankState::default()
        }
    });
    let failure_report = world.faults().next().map(|fault| fault.detail.clone());
    PodState {
        pod: Some(pod),
        epoch: world.roster().epoch,
        failure_report,
        ranks: ranks.collect(),
        ..PodState::default()
    }
}

fn describe(clients: &Clients, group: &Group, open: &Open) -> OpenCall {
    let members = &group.members;
    let operation = &open.call.operation;
    let partners = match open.other_end() {
        Some(other) => members.to_world([other]),
        None => members.world_ranks.iter().copied().collect(),
    };
    let place =
        open.seq.map_or_else(|| format!("in {}", members.name()), |seq| members.name_call(seq));
    let mut call = format!("{operation}{}, {place}", open.call.remarks);
    call.truncate(call.floor_char_boundary(CALL_BYTES));
    OpenCall {
        call,
        group: members.id,
        seq: open.seq,
        partners,
        seconds: (clients.now() - open.began()).as_secs_f64(),
        is_moving: open.moving_since.is_some(),
        has_stopped: clients.has_stopped(open),
    }
}

/// Returns at most `most` finished calls of each rank, followed by the pod's open calls.
pub fn trace(
    clients: &Clients,
    world: Option<&World>,
    now_us: u64,
    most: usize,
) -> Vec<TracedCall> {
    let now = clients.now();
    let logs = clients.recorder().ranks().iter();
    let finished =
        logs.flat_map(|log| log.records.iter().skip(log.records.len().saturating_sub(most)));
    let open = world.into_iter().flat_map(World::calls).take(OPEN_CALLS_SHOWN.min(most));
    let open = open.map(|open| {
        Record::new(open, clients.place(open.call.local_rank), now).traced(now, now_us)
    });
    finished.map(|record| record.traced(now, now_us)).chain(open).collect()
}
