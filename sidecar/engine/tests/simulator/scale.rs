//! Jobs of many pods: what each pod's share of the work costs, and who is blamed when one fails.

use std::time::Duration;

use paceline_coordinator::{Outcome, Replacement, Shape};
use paceline_core::{ArraySpec, DType, Rank};
use paceline_protocol::{Epoch, FaultKind, GroupId, Operation, Reply, launch::Ending};
use rand::{RngExt, seq::SliceRandom};

use crate::{
    cluster::{Cluster, host_of},
    fail,
    faults::{assert_recovers, assert_undisturbed, seconds},
    network::COORDINATOR,
    seeds::each_seed,
    succeed,
    training::Training,
    work::Group,
};

const COSTS: [&str; 3] = ["messages", "bytes", "connections"];

/// The costs of the busiest pod so far. Whole rosters are left out.
fn costs(cluster: &Cluster) -> [usize; 3] {
    let of_pods = cluster.pods.iter().map(|pod| {
        let (links, stream) = (&pod.traffic, &pod.stream.sent);
        [links.frames + stream.announcements, links.bytes + stream.bytes, links.connections]
    });
    of_pods.fold([0; 3], |most, pod| [0, 1, 2].map(|at| most[at].max(pod[at])))
}

fn regroup(cluster: &mut Cluster, group: &Group, epoch: u64) {
    let call = |rank: &usize| cluster.call(*rank, GroupId::WORLD, Operation::Regroup, None, None);
    for ticket in Vec::from_iter(group.members.iter().map(call)) {
        let Ok(Reply::Group(info)) = cluster.wait(ticket) else { panic!("the regroup failed") };
        assert_eq!((info.epoch, info.size as usize), (Epoch(epoch), group.members.len()));
    }
}

/// The ranks exit in any order over a second, and each pod's connections close soon after.
fn end(cluster: &mut Cluster, group: &Group) {
    let mut ranks = group.members.clone();
    ranks.shuffle(&mut cluster.rng);
    for batch in ranks.chunks(ranks.len().div_ceil(10)) {
        batch.iter().for_each(|rank| cluster.exit(*rank, Ending::Status(0)));
        cluster.run_for(Duration::from_millis(120));
        batch.iter().for_each(|host| cluster.stop(*host));
    }
    cluster.run_for(seconds(1));
}

/// Runs a job through its start, calls, a timeout, a loss and its end. Returns its costs.
fn life(pods: usize) -> [usize; 3] {
    let cluster = &mut Cluster::new(pods as u64, pods, 1);
    let world = Group::world(cluster);
    let began = cluster.now;
    // Heartbeats cost by the second, so each stage gets the same time in a job of any size.
    let end_stage = |cluster: &mut Cluster, name, second| {
        let left = (began + seconds(second)).checked_duration_since(cluster.now);
        cluster.run_for(left.unwrap_or_else(|| panic!("{name} took too long")));
        println!("{pods} pods, after {name}: {:?}", costs(cluster));
    };
    let calls = world.allreduce(cluster, &world.members, 1, None);
    succeed(cluster, calls);
    end_stage(cluster, "the start", 3);

    let mut calls = world.allreduce(cluster, &world.members, 300, None);
    calls.extend(world.allreduce(cluster, &world.members, 32 << 10, None));
    calls.extend(world.broadcast(cluster, pods / 3, 20_000));
    succeed(cluster, calls);
    end_stage(cluster, "calls", 6);

    let late = cluster.rng.random_range(0..pods);
    let calls = world.allreduce(cluster, &world.without(late), 1, Some(seconds(1)));
    fail(cluster, calls, FaultKind::Stall, &[late]);
    regroup(cluster, &world, 2);
    end_stage(cluster, "a timeout", 10);

    let lost = cluster.rng.random_range(0..pods);
    cluster.pods[lost].is_dead = true;
    let rest = Group { members: world.without(lost), ..world };
    let calls = rest.allreduce(cluster, &rest.members, 1, None);
    fail(cluster, calls, FaultKind::PeerLost, &[lost]);
    regroup(cluster, &rest, 3);
    let calls = rest.allreduce(cluster, &rest.members, 1, None);
    succeed(cluster, calls);
    end_stage(cluster, "a loss", 20);

    end(cluster, &rest);
    let summary = &cluster.control.summary;
    assert_eq!(summary.outcome, Some(Outcome::Complete));
    assert_eq!(summary.failure_report.as_ref().map(|(epoch, _)| *epoch), Some(Epoch(2)));
    println!("{pods} pods, after the end: {:?}", costs(cluster));
    costs(cluster)
}

fn assert_logarithmic(few: usize, many: usize) {
    let allowed = f64::from(many.ilog2()) / f64::from(few.ilog2());
    for (name, (few, many)) in COSTS.iter().zip(life(few).into_iter().zip(life(many))) {
        assert!(many as f64 <= allowed * few as f64, "a pod's {name} grow from {few} to {many}");
    }
}

#[test]
fn from_64_to_1024_pods_the_costs_of_a_pod_grow_no_faster_than_log_n() {
    assert_logarithmic(64, 1024);
}

#[test]
#[ignore = "it takes minutes and gigabytes; `make test-large` runs it"]
fn nor_do_they_up_to_4096() {
    assert_logarithmic(64, 4096);
}

fn elastic(seed: u64, pods: u32, min_pods: u32) -> Training {
    let replacement = Replacement::WhileAnySurvives;
    let shape =
        Shape { pods, ranks_per_pod: 1, min_pods, unit_pods: 1, max_restarts: 0, replacement };
    let mut training = Training::new(Cluster::of(seed, shape));
    training.program.guilty = Some(Default::default());
    training
}

/// Causes the fault with this number. Only the first five give a reason to blame anybody.
fn cause(training: &mut Training, fault: u32) {
    let roster = training.cluster.control.summary.roster.as_ref().expect("a roster");
    let live = Vec::from_iter(roster.members.iter().map(host_of));
    let host = live[training.cluster.rng.random_range(0..live.len())];
    let mut guilty = vec![host];
    match fault {
        0 => training.end(host, Ending::Signal(9)),
        1 => training.kill_pod(host, false),
        2 => {
            // A node with several pods.
            guilty =
                live.iter().copied().filter(|other| (host..host + 3).contains(other)).collect();
            guilty.iter().for_each(|host| training.kill_pod(*host, false));
        }
        3 => drop(training.cluster.network.isolated.insert(host)),
        4 => training.cluster.pods[host].is_paused = true,
        5 => {
            guilty.clear();
            training.cluster.pods[host].is_paused = true;
            training.after(seconds(3), move |job| job.cluster.pods[host].is_paused = false);
            training.after(seconds(3), |job| job.cluster.resume());
        }
        _ => {
            guilty.clear();
            black_out(training, seconds(8));
        }
    }
    training.program.guilty.get_or_insert_default().extend(guilty);
    let errors = training.errors;
    training.run_until(seconds(if fault < 5 { 7 } else { 10 }), |job| job.errors > errors);
    assert_eq!(training.errors > errors, fault < 5, "fault {fault}");
    let epoch = training.latest.0;
    assert!(fault >= 5 || training.run_until(seconds(30), |job| job.latest.0 > epoch));
    assert_recovers(training, seconds(60));
}

fn black_out(training: &mut Training, time: Duration) {
    let before = training.cluster.network.isolated.clone();
    training.cluster.network.isolated.extend((0..training.cluster.pods.len()).chain([COORDINATOR]));
    training.after(time, |training| {
        training.cluster.network.isolated = before;
        training.cluster.resume();
    });
}

fn survives(seed: u64, pods: u32, faults: impl IntoIterator<Item = u32>) {
    let mut training = elastic(seed, pods, 1);
    // Handshakes take longer than the peer timeout.
    training.cluster.longest_handshake = seconds(8);
    assert_recovers(&mut training, seconds(60));
    assert_undisturbed(&mut training, seconds(2));
    training.cluster.longest_handshake = Duration::ZERO;
    faults.into_iter().for_each(|fault| cause(&mut training, fault));
    assert_undisturbed(&mut training, seconds(2));
}

#[test]
fn no_healthy_pod_is_blamed_for_any_fault() {
    each_seed(14, |seed| survives(seed, 20 + 3 * (seed % 10) as u32, [seed as u32 % 7, 1]));
}

#[test]
#[ignore = "it takes minutes; `make test-large` runs it"]
fn nor_is_one_among_1024() {
    survives(0, 1024, 0..7);
}

#[test]
fn a_blackout_loses_no_pod_and_fails_no_call() {
    each_seed(24, |seed| {
        let mut training = elastic(seed, 2 + seed as u32 % 6, 2);
        assert_recovers(&mut training, seconds(30));
        // Calls time out after 20 s.
        let time = seconds(5) + training.up_to(14_000);
        black_out(&mut training, time);
        assert_undisturbed(&mut training, seconds(45));
    });
}

#[test]
fn after_a_blackout_that_fails_its_calls_the_job_goes_on_with_the_same_pods() {
    each_seed(24, |seed| {
        let pods = 3 + seed as u32 % 6;
        let mut training = elastic(seed, pods, 2);
        assert_recovers(&mut training, seconds(30));
        let time = seconds(20) + training.up_to(200_000);
        black_out(&mut training, time);
        training.run_until(time, |_| false);
        let epoch = training.latest.0;
        assert_recovers(&mut training, seconds(20));
        assert!(training.latest.0.0 <= epoch.0 + 1 && training.deleted.is_empty());
    });
}

#[test]
fn a_job_that_cannot_go_on_outlasts_a_pause_but_names_a_pod_that_is_gone_at_once() {
    let (unit_pods, replacement) = (1, Replacement::Never);
    let shape =
        Shape { pods: 4, ranks_per_pod: 1, min_pods: 4, unit_pods, max_restarts: 0, replacement };
    let cluster = &mut Cluster::of(0, shape);
    let world = Group::world(cluster);
    cluster.run_for(seconds(1));
    cluster.pods[2].is_paused = true;
    let calls = world.allreduce(cluster, &world.members, 1, None);
    cluster.run_for(seconds(55));
    cluster.pods[2].is_paused = false;
    cluster.resume();
    succeed(cluster, calls);

    let began = cluster.now;
    cluster.pods[2].is_dead = true;
    cluster.change(|membership| _ = membership.lose("2", "it was deleted"));
    let calls = world.allreduce(cluster, &world.without(2), 1, None);
    fail(cluster, calls, FaultKind::PeerLost, &[2]);
    assert!(cluster.now < began + seconds(1));
}

#[test]
fn a_timeout_names_the_late_rank_and_not_a_punctual_one_whose_sidecar_pauses() {
    each_seed(40, |seed| {
        let cluster = &mut Cluster::new(seed, 4 + seed as usize % 20, 1);
        let world = Group::world(cluster);
        let mut ranks = world.members.clone();
        ranks.shuffle(&mut cluster.rng);
        let (late, paused) = (ranks[0], ranks[1]);
        cluster.run_for(seconds(1));
        let calls = world.allreduce(cluster, &world.without(late), 1, Some(seconds(3)));
        cluster.run_for(Duration::from_millis(2900));
        cluster.pods[paused].is_paused = true;
        cluster.run_for(seconds(4));
        cluster.pods[paused].is_paused = false;
        cluster.resume();
        fail(cluster, calls, FaultKind::Stall, &[late]);
    });
}

#[test]
fn a_call_that_waits_for_a_rank_that_left_unannounced_learns_of_it() {
    for has_stopped in [false, true] {
        let cluster = &mut Cluster::new(0, 64, 1);
        let world = Group::world(cluster);
        cluster.run_for(seconds(1));
        // The first departures are flooded, and the last of these is not.
        for rank in 32..=43 {
            cluster.exit(rank, Ending::Status(0));
            cluster.run_for(Duration::from_millis(500));
            if has_stopped {
                cluster.stop(rank);
            }
        }
        let began = cluster.now;
        let receive = Operation::Recv { src: Some(Rank(43)), tag: 0, array: None };
        let ticket = cluster.call(20, world.id, receive, None, None);
        let fault = cluster.wait(ticket).expect_err("no message");
        assert!(fault.ranks.iter().eq([Rank(43)]) && fault.detail.contains("status 0"), "{fault}");
        assert!(cluster.now < began + seconds(if has_stopped { 8 } else { 2 }));
        assert!(passes_message(cluster, 20, 21), "the group has failed");
    }
}

fn send(cluster: &mut Cluster, src: usize, dst: usize) {
    let send = Operation::Send {
        array: ArraySpec::new(DType::UInt8, &[1]),
        dst: Rank(dst as u32),
        tag: 0,
    };
    cluster.call(src, GroupId::WORLD, send, Some(vec![7]), None);
}

fn passes_message(cluster: &mut Cluster, src: usize, dst: usize) -> bool {
    send(cluster, src, dst);
    let receive = Operation::Recv { src: Some(Rank(src as u32)), tag: 0, array: None };
    let ticket = cluster.call(dst, GroupId::WORLD, receive, None, None);
    cluster.wait(ticket).is_ok()
}

#[test]
fn a_pod_whose_ranks_exited_before_another_reached_it_is_not_lost_when_it_stops() {
    let cluster = &mut Cluster::new(0, 32, 2);
    cluster.run_for(seconds(1));
    for rank in (1..64).step_by(2).chain([44]) {
        cluster.exit(rank, Ending::Status(0));
        cluster.run_for(Duration::from_millis(200));
    }
    assert!(passes_message(cluster, 42, 20));
    send(cluster, 20, 44);
    cluster.exit(42, Ending::Status(0));
    cluster.run_for(seconds(1));
    [21, 22].into_iter().for_each(|host| cluster.stop(host));
    cluster.run_for(seconds(1));
    assert!(passes_message(cluster, 20, 0));
}

#[test]
fn a_pod_that_has_lost_all_its_neighbours_blames_no_healthy_one() {
    let mut training = elastic(0, 12, 2);
    assert_recovers(&mut training, seconds(30));
    let lost = [1, 2, 4, 8, 10, 11];
    training.program.guilty = Some(lost.into());
    lost.into_iter().for_each(|host| training.kill_pod(host, false));
    assert!(training.run_until(seconds(20), |training| training.latest.2 == 6));
}

#[test]
fn connections_close_when_they_are_idle_and_open_again() {
    let cluster = &mut Cluster::new(0, 24, 1);
    cluster.run_for(seconds(1));
    let usual = cluster.pods[0].traffic.peers.clone();
    for _ in 0..2 {
        assert!((1..24).all(|rank| passes_message(cluster, rank, 0)));
        assert_eq!(cluster.pods[0].traffic.peers.len(), 23);
        cluster.run_for(seconds(65));
        assert_eq!(cluster.pods[0].traffic.peers, usual);
    }
}
