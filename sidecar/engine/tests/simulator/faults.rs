//! Elastic jobs under random faults. `training` checks every result; this checks that the job moves
//! again, with all its pods and no more errors, once the faults have ended.

use std::time::Duration;

use paceline_coordinator::{Replacement, Shape};
use paceline_protocol::launch::Ending;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{
    cluster::Cluster,
    job::{CALL_TIMEOUT, Job, Program},
    network::{COORDINATOR, Host},
    seeds::each_seed,
    training::Training,
};

pub const LONGEST_FAULT_MS: u64 = 30_000;

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn any_shape(rng: &mut StdRng) -> Shape {
    let unit_pods = if rng.random_ratio(1, 4) { 2 } else { 1 };
    let units = rng.random_range(2..=5);
    // Neither kind ever gives up: one restarts its ranks, and the other gets new pods.
    let (max_restarts, replacement) =
        if rng.random() { (1000, Replacement::WhileAnySurvives) } else { (0, Replacement::Always) };
    let pods = units * unit_pods;
    let min_pods = rng.random_range(1..=units) * unit_pods;
    Shape {
        pods,
        ranks_per_pod: rng.random_range(1..=2),
        min_pods,
        unit_pods,
        max_restarts,
        replacement,
    }
}

pub fn live_pods(job: &Job<impl Program>) -> Vec<Host> {
    (0..job.cluster.pods.len()).filter(|host| !job.cluster.pods[*host].is_dead).collect()
}

/// Causes a fault, and plans its end. Returns its name.
pub fn any_fault(job: &mut Job<impl Program>) -> String {
    let live = live_pods(job);
    let most_ms = if job.cluster.rng.random() { 4000 } else { LONGEST_FAULT_MS };
    let time = job.up_to(most_ms);
    let rng = &mut job.cluster.rng;
    let Some(&host) = live.choose(rng) else { return "nothing".into() };
    let other = *live.choose(rng).expect("a pod");
    let kind = rng.random_range(0..11);
    let seen = rng.random();
    let rank = job.ranks_of(host).choose(&mut job.cluster.rng).copied();
    let mut cuts = Vec::new();
    let name = match (kind, rank) {
        (0, Some(rank)) => {
            job.end(rank, Ending::Signal(9));
            format!("kill rank {rank}")
        }
        (1, Some(rank)) => {
            job.cluster.frozen.insert(rank);
            job.after(time * 2, move |job| _ = job.cluster.frozen.remove(&rank));
            format!("freeze rank {rank}")
        }
        (0..=2, _) => {
            job.kill_pod(host, seen);
            // Kubernetes evicts the pods of a node that has gone.
            job.after(seconds(60), move |job| job.kill_pod(host, true));
            format!("kill pod {host}, seen: {seen}")
        }
        (3, _) => {
            job.cluster.pods[host].is_paused = true;
            job.after(time, move |job| job.cluster.pods[host].is_paused = false);
            format!("freeze pod {host}")
        }
        (4, _) => {
            cuts.extend([(host, other)].into_iter().chain(seen.then_some((other, host))));
            format!("cut {cuts:?}")
        }
        (5 | 6, _) => {
            let hosts = live.iter().copied().chain([COORDINATOR]);
            let (near, far): (Vec<_>, Vec<_>) = hosts.partition(|_| job.cluster.rng.random());
            for (a, b) in near.iter().flat_map(|a| far.iter().map(move |b| (*a, *b))) {
                cuts.extend([(a, b)].into_iter().chain((kind == 5).then_some((b, a))));
            }
            format!("partition {near:?} from {far:?}, both ways: {}", kind == 5)
        }
        (7, _) => {
            job.cluster.pods[host].stream.lag = time / 4;
            job.after(time, move |job| job.cluster.pods[host].stream.lag = Duration::ZERO);
            format!("delay the rosters of pod {host}")
        }
        (8, _) => {
            if seen {
                job.cluster.stop_operator()
            } else {
                job.cluster.control.dies_storing = true
            }
            job.after(time, |job| job.cluster.start_operator());
            format!("stop the operator, at once: {seen}")
        }
        (9, _) => {
            job.drain(host);
            format!("drain pod {host}")
        }
        _ => {
            let Shape { min_pods, unit_pods, .. } = job.cluster.control.shape;
            let pods = min_pods + unit_pods * job.cluster.rng.random_range(0..3);
            job.resize(pods);
            format!("resize to {pods}")
        }
    };
    job.cluster.network.cuts.extend(&cuts);
    job.after(time, move |job| job.cluster.network.cuts.retain(|cut| !cuts.contains(cut)));
    [time, time * 2].into_iter().for_each(|time| job.after(time, |job| job.cluster.resume()));
    format!("{name}, for {time:?}")
}

pub fn is_whole(job: &Job<impl Program>) -> bool {
    let control = &job.cluster.control;
    let (epoch, _, size) = job.latest;
    let is_current = control.summary.roster.as_ref().is_some_and(|roster| roster.epoch == epoch);
    is_current && size == control.shape.pods * control.shape.ranks_per_pod
}

pub fn assert_recovers(job: &mut Job<impl Program>, within: Duration) {
    let step = job.latest;
    let moves = job.run_until(within, |job| is_whole(job) && job.latest > step);
    assert!(moves, "the job does not recover: {:#?}", job.cluster.control.summary);
}

pub fn assert_undisturbed(job: &mut Job<impl Program>, time: Duration) {
    let errors = job.errors;
    let (epoch, step, _) = job.latest;
    job.run_until(time, |_| false);
    assert_eq!((job.errors, job.latest.0), (errors, epoch), "{:#?}", job.cluster.control.summary);
    assert!(job.latest.1 > step);
}

#[test]
fn under_random_faults_no_result_is_wrong_and_the_job_recovers() {
    each_seed(500, |seed| {
        let shape = any_shape(&mut StdRng::seed_from_u64(seed));
        let mut training = Training::new(Cluster::of(seed, shape));
        let start = training.cluster.now;
        println!("{shape:?}");
        for _ in 0..training.cluster.rng.random_range(1..=6) {
            // Many faults fall into the regrouping after the last.
            let most_ms = *[200, 3000, 12_000].choose(&mut training.cluster.rng).expect("times");
            let pause = training.up_to(most_ms);
            training.run_until(pause, |_| false);
            println!("{:?}: {}", training.cluster.now - start, any_fault(&mut training));
        }
        training
            .run_until(Duration::from_millis(2 * LONGEST_FAULT_MS) + CALL_TIMEOUT / 2, |_| false);
        assert_recovers(&mut training, seconds(400));
        assert_undisturbed(&mut training, seconds(8));
    });
}

fn steady(seed: u64, pods: u32) -> Training {
    let shape = Shape {
        pods,
        ranks_per_pod: 1,
        min_pods: 1,
        unit_pods: 1,
        max_restarts: 0,
        replacement: Replacement::WhileAnySurvives,
    };
    let mut training = Training::new(Cluster::of(seed, shape));
    assert_recovers(&mut training, seconds(30));
    training
}

/// The time until a step is committed in the next epoch.
fn recovery(training: &mut Training) -> Duration {
    let start = training.cluster.now;
    let epoch = training.latest.0;
    assert!(training.run_until(seconds(60), |training| training.latest.0 > epoch));
    training.cluster.now - start
}

#[test]
fn a_drained_pod_leaves_and_is_replaced_without_failing_a_call() {
    each_seed(40, |seed| {
        let mut training = steady(seed, 2 + seed as u32 % 4);
        let pause = seconds(1) + training.up_to(1000);
        training.run_until(pause, |_| false);
        training.drain(seed as usize % 2);
        recovery(&mut training);
        assert_recovers(&mut training, seconds(20));
        training.run_until(seconds(40), |_| false);
        assert_eq!(training.errors, 0);
    });
}

#[test]
fn a_pause_below_the_peer_timeout_and_a_lost_operator_cause_no_error() {
    each_seed(40, |seed| {
        let mut training = steady(seed, 2 + seed as u32 % 4);
        training.cluster.stop_operator();
        training.cluster.pods[seed as usize % 2].is_paused = true;
        training.after(seconds(4), |training| {
            training.cluster.pods.iter_mut().for_each(|pod| pod.is_paused = false);
            training.cluster.resume();
        });
        training.after(seconds(30), |training| training.cluster.start_operator());
        assert_undisturbed(&mut training, seconds(60));
    });
}

#[test]
fn after_a_partition_the_larger_side_goes_on_and_on_a_tie_the_lowest_index() {
    for (far, expected) in
        [(&[0, 1][..], &[2, 3, 4][..]), (&[1, 2, 4], &[1, 2, 4]), (&[1, 3], &[0, 2])]
    {
        let pods = far.len() + if far == expected { 2 } else { expected.len() };
        let mut training = steady(0, pods as u32);
        let near = (0..pods).filter(|host| !far.contains(host));
        training
            .cluster
            .network
            .cuts
            .extend(near.flat_map(|a| far.iter().flat_map(move |b| [(a, *b), (*b, a)])));
        assert!(recovery(&mut training) < seconds(8));
        let roster = training.cluster.control.summary.roster.clone().expect("a roster");
        assert_eq!(
            roster.members.iter().map(crate::cluster::host_of).collect::<Vec<_>>(),
            expected
        );
    }
}
