//! Whole jobs, run from a seed. `SEEDS=100..200` picks others, and `SEEDS=7..8` replays one.

mod calls;
mod cluster;
mod control;
mod coordinator;
mod faults;
mod job;
mod network;
mod regrouping;
mod resuming;
mod run;
mod scale;
mod seeds;
mod staging;
mod traffic;
mod training;
mod work;

use std::time::Duration;

use cluster::Cluster;
use paceline_core::{Rank, RankSet};
use paceline_protocol::{
    Epoch, FaultKind, GroupId, LocalRank, Operation, Reply, Seq,
    launch::Ending,
    peer::{Body, Decoder, Flow, Frame, GroupBody, PREAMBLE},
};
use rand::{RngExt, seq::IndexedRandom};
use seeds::each_seed;
use work::{Expected, Group};

/// Runs a scenario on jobs of at least `least_pods` pods, of 1 to 3 ranks each.
fn for_seeds(least_pods: usize, scenario: fn(&mut Cluster, Group)) {
    each_seed(42, |seed| {
        let mut cluster = Cluster::new(seed, least_pods + seed as usize % 7, 1 + seed as usize % 3);
        let world = Group::world(&cluster);
        scenario(&mut cluster, world);
    });
}

fn succeed(cluster: &mut Cluster, calls: Vec<Expected>) {
    calls.into_iter().for_each(|call| assert_eq!(call.settle(cluster), Ok(())));
}

fn fail(
    cluster: &mut Cluster,
    calls: impl IntoIterator<Item = Expected>,
    kind: FaultKind,
    at_fault: &[usize],
) {
    let at_fault: RankSet = at_fault.iter().map(|rank| Rank(*rank as u32)).collect();
    for call in calls {
        let fault = call.settle(cluster).expect_err("the call must fail");
        assert_eq!((fault.kind, &fault.ranks), (kind, &at_fault), "{fault}");
    }
}

fn any_rank(cluster: &mut Cluster) -> usize {
    let size = cluster.size();
    cluster.rng.random_range(0..size)
}

fn any_length(cluster: &mut Cluster) -> usize {
    *[3, 10_000, 200_000].choose(&mut cluster.rng).expect("lengths")
}

#[test]
fn overlapping_calls_in_nested_groups_give_right_results_and_leave_nothing_buffered() {
    for_seeds(1, |cluster, world| {
        let mut groups = vec![world];
        for _ in 0..2 {
            let mut calls = Vec::new();
            for _ in 0..8 {
                let group = groups.choose(&mut cluster.rng).expect("a group").clone();
                calls.extend(group.anything(cluster));
            }
            let parent = groups.choose(&mut cluster.rng).expect("a group").clone();
            groups.extend(parent.split(cluster));
            let parent = groups.choose(&mut cluster.rng).expect("a group").clone();
            groups.extend(parent.divide(cluster));
            groups.push(parent.form(cluster));
            succeed(cluster, calls);
        }
        assert!(cluster.pods.iter().all(|pod| pod.engine.buffered_bytes() == 0));
    });
}

#[test]
fn a_long_allreduce_sends_one_copy_a_pod_however_many_ranks_it_has() {
    let mut cluster = Cluster::new(0, 3, 2);
    let len = 4_000_001;
    let world = Group::world(&cluster);
    let calls = world.allreduce(&mut cluster, &world.members, len, None);
    succeed(&mut cluster, calls);
    assert_eq!(cluster.chunk_bytes_sent, 2 * (3 - 1) * 4 * len);
}

#[test]
fn a_small_call_does_not_wait_for_the_large_ones_before_it() {
    let mut cluster = Cluster::new(0, 3, 1);
    let world = Group::world(&cluster);
    let len = 2_000_000;
    let large: Vec<_> =
        (0..6).flat_map(|_| world.allreduce(&mut cluster, &world.members, len, None)).collect();
    let small = world.allreduce(&mut cluster, &world.members, 3, None);
    succeed(&mut cluster, small);
    assert!(cluster.chunk_bytes_sent < 2 * (3 - 1) * 4 * len, "a large call's worth went first");
    succeed(&mut cluster, large);
}

#[test]
fn a_rank_that_is_minutes_late_is_no_failure_and_makes_nobody_buffer() {
    for_seeds(2, |cluster, world| {
        let late = any_rank(cluster);
        let early: Vec<_> =
            (0..3).map(|_| world.allreduce(cluster, &world.without(late), 100_000, None)).collect();
        cluster.run_for(Duration::from_secs(120));
        assert_eq!(cluster.chunk_bytes_sent, 0);
        for calls in early {
            let own = world.allreduce(cluster, &[late], 100_000, None);
            // The late rank's values have another salt, so only the outcome is compared.
            calls.iter().chain(&own).for_each(|call| assert!(cluster.wait(call.ticket).is_ok()));
        }
    });
}

#[test]
fn all_ranks_name_the_one_whose_call_differs() {
    for_seeds(3, |cluster, world| {
        let odd = any_rank(cluster);
        let len = any_length(cluster);
        let other_len = any_length(cluster) + 1;
        let mut calls = world.allreduce(cluster, &world.without(odd), len, None);
        calls.extend(world.allreduce(cluster, &[odd], other_len, None));
        calls.extend(world.allreduce(cluster, &world.members, 100_000, None));
        fail(cluster, calls, FaultKind::Mismatch, &[odd]);
    });
}

#[test]
fn a_timeout_names_the_absent_rank_to_all_whoever_timed_out() {
    for_seeds(2, |cluster, world| {
        let absent = any_rank(cluster);
        let len = any_length(cluster);
        let present = world.without(absent);
        let mut calls = world.allreduce(cluster, &present[1..], len, None);
        calls.extend(world.allreduce(cluster, &present[..1], len, Some(Duration::from_secs(3))));
        fail(cluster, calls, FaultKind::Stall, &[absent]);
    });
}

#[test]
fn a_timeout_names_a_rank_that_stopped_copying() {
    for_seeds(2, |cluster, world| {
        let stopped = any_rank(cluster);
        cluster.frozen.insert(stopped);
        // One of so many calls is bound to stream through the frozen rank's staging buffer.
        let rounds: Vec<_> = (0..12)
            .map(|_| {
                world.allreduce(cluster, &world.members, 20_000, Some(Duration::from_secs(30)))
            })
            .collect();
        let after = world.allreduce(cluster, &world.without(stopped), 1, None);
        drop(rounds);
        let fault = cluster.wait(after[0].ticket).expect_err("a stall");
        assert!(fault.detail.contains("stopped in the middle"), "{fault}");
        fail(cluster, after.into_iter().skip(1), FaultKind::Stall, &[stopped]);
    });
}

#[test]
fn after_a_loss_no_result_is_wrong_all_name_the_same_ranks_and_a_new_epoch_works() {
    for_seeds(3, |cluster, world| {
        let mut groups = world.split(cluster);
        groups.push(world.clone());
        let victim = any_rank(cluster);
        let per_pod = cluster.ranks_per_pod;
        let pod = victim / per_pod;
        let silent = cluster.rng.random();
        let calls: Vec<_> =
            groups.iter().cycle().take(8).flat_map(|group| group.anything(cluster)).collect();
        let pause = Duration::from_micros(cluster.rng.random_range(0..100_000));
        cluster.run_for(pause);
        let lost: Vec<usize> =
            if silent { (pod * per_pod..(pod + 1) * per_pod).collect() } else { vec![victim] };
        if silent {
            _ = cluster.network.isolated.insert(pod)
        } else {
            cluster.exit(victim, Ending::Signal(9))
        }

        for call in calls.into_iter().filter(|call| !lost.contains(&call.rank)) {
            if let Err(fault) = call.settle(cluster) {
                assert_eq!(
                    fault.ranks.iter().map(Rank::index).collect::<Vec<_>>(),
                    lost,
                    "{fault}"
                );
            }
        }
        let survivors = Group {
            members: world.members.iter().copied().filter(|rank| rank / per_pod != pod).collect(),
            ..world
        };
        let calls = survivors.allreduce(cluster, &survivors.members, 1, None);
        fail(cluster, calls, FaultKind::PeerLost, &lost);

        let regroup =
            |rank: &usize| cluster.call(*rank, GroupId::WORLD, Operation::Regroup, None, None);
        let regroups: Vec<_> = survivors.members.iter().map(regroup).collect();
        let mut barriers = Vec::new();
        for (position, (ticket, rank)) in regroups.into_iter().zip(&survivors.members).enumerate() {
            let Ok(Reply::Group(info)) = cluster.wait(ticket) else { panic!("the regroup failed") };
            assert_eq!((info.epoch, info.rank.index()), (Epoch(2), position));
            barriers.push(cluster.call(*rank, GroupId::WORLD, Operation::Barrier, None, None));
        }
        let calls = (0..3).flat_map(|_| survivors.anything(cluster)).collect();
        succeed(cluster, calls);
    });
}

#[test]
fn ranks_and_sidecars_that_leave_one_by_one_fail_only_calls_that_they_never_made() {
    for_seeds(2, |cluster, world| {
        let last = any_rank(cluster);
        let per_pod = cluster.ranks_per_pod;
        let len = any_length(cluster);
        let mut calls = world.allreduce(cluster, &world.members, len, None);
        let own = calls.remove(last);
        for call in calls {
            let rank = call.rank;
            succeed(cluster, vec![call]);
            cluster.exit(rank, Ending::Status(0));
        }
        succeed(cluster, vec![own]);
        cluster.run_for(Duration::from_secs(1));
        cluster
            .network
            .isolated
            .extend((0..cluster.pods.len()).filter(|pod| *pod != last / per_pod));
        cluster.run_for(Duration::from_secs(30));

        let alone = Operation::Send {
            array: paceline_core::ArraySpec::new(paceline_core::DType::UInt8, &[0]),
            dst: Rank(last as u32),
            tag: 0,
        };
        let ticket = cluster.call(last, GroupId::WORLD, alone, Some(vec![]), None);
        assert_eq!(
            cluster.wait(ticket),
            Ok(Reply::Nothing),
            "the silence of finished pods is no loss"
        );
        let calls = world.allreduce(cluster, &[last], 1, None);
        fail(cluster, calls, FaultKind::PeerLost, &world.without(last));
    });
}

#[test]
fn an_exit_reaches_groups_of_a_grouping_whenever_they_are_first_used() {
    for_seeds(2, |cluster, world| {
        let leaver = any_rank(cluster);
        let theirs = |cluster: &mut Cluster| {
            world
                .divide(cluster)
                .into_iter()
                .find(|group| group.members.contains(&leaver))
                .expect("a group")
        };
        let used = theirs(cluster);
        let waiting = theirs(cluster);
        let later = theirs(cluster);
        let mut made = used.allreduce(cluster, &used.members, 100_000, None);
        let mut unmade = waiting.allreduce(cluster, &waiting.without(leaver), 1, None);
        let own =
            made.remove(used.members.iter().position(|rank| *rank == leaver).expect("a member"));
        succeed(cluster, vec![own]);
        cluster.exit(leaver, Ending::Status(0));
        succeed(cluster, made);
        cluster.run_for(Duration::from_secs(1));
        unmade.extend(later.allreduce(cluster, &later.without(leaver), 1, None));
        fail(cluster, unmade, FaultKind::PeerLost, &[leaver]);
    });
}

#[test]
fn a_closed_group_fails_the_others_even_if_they_hear_of_it_before_their_split_ends() {
    for_seeds(2, |cluster, world| {
        let split = Operation::Split { color: Some(0), key: None };
        let tickets: Vec<_> = world
            .members
            .iter()
            .map(|rank| cluster.call(*rank, world.id, split.clone(), None, None))
            .collect();
        let Ok(Reply::Group(info)) = cluster.wait(tickets[0]) else { panic!("the split failed") };
        cluster.act(0, |engine| engine.close_group(LocalRank(0), None, info.id));
        tickets[1..].iter().for_each(|ticket| assert!(cluster.wait(*ticket).is_ok()));
        let group = Group { id: info.id, ..world };
        let calls = group.allreduce(cluster, &group.without(0), 1, None);
        fail(cluster, calls, FaultKind::PeerLost, &[0]);
    });
}

#[test]
fn a_chunk_without_credit_is_a_failure_of_its_sender() {
    let mut cluster = Cluster::new(0, 3, 1);
    let world = Group::world(&cluster);
    let calls = world.allreduce(&mut cluster, &[0, 1], 100_000, None);
    cluster.run_for(Duration::from_secs(1));
    let body = Body::Group(
        world.id,
        GroupBody::Chunk { flow: Flow::Collective(Seq(0)), line: 0, index: 1000 },
    );
    cluster.inject(2, 0, Frame { epoch: Epoch(1), body, payload: vec![0; 8].into() });
    fail(&mut cluster, calls, FaultKind::PeerLost, &[2]);
}

#[test]
fn frames_of_noise_panic_no_engine() {
    for_seeds(2, |cluster, world| {
        let mut decoded = 0;
        cluster.run_for(Duration::from_secs(1));
        for _ in 0..4 {
            world.anything(cluster);
            for _ in 0..3000 {
                // Small bytes make valid variants, lengths and ranks likely. The first is the
                // epoch.
                let header: Vec<u8> =
                    [1].into_iter()
                        .chain((0..40).map(|_| {
                            cluster.rng.random_range(0..5) * cluster.rng.random_range(0..2)
                        }))
                        .collect();
                let bytes = [&PREAMBLE[..], &[41, 0, 0, 0, 0, 0, 0, 0], &header].concat();
                if let Ok(Some(frame)) = Decoder::default().next(&mut &bytes[..])
                    && matches!(
                        frame.body,
                        Body::Group(..) | Body::Status { .. } | Body::Refund { .. }
                    )
                {
                    decoded += 1;
                    cluster.inject(1, 0, frame);
                }
            }
            cluster.run_for(Duration::from_millis(1));
        }
        assert!(decoded > 100, "only {decoded} frames reached the engine");
    });
}
