//! Jobs that resume from checkpoints in the sidecars' memory.
//!
//! `keeper` and `store` are the ranks' program, and `launcher` runs it. Whatever the scenario, they
//! and `ledger` check what is restored, the place that each rank starts with, and who uses a
//! restart. The tests here add what each kind of fault may cost.

mod keeper;
mod launcher;
mod ledger;
mod process;
mod store;

use paceline_coordinator::{Outcome, Replacement, Shape};
use paceline_protocol::{Operation, launch::Ending, limits};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{keeper::Settings, launcher::Resuming};
use crate::{
    cluster::{Cluster, host_of},
    faults::{
        LONGEST_FAULT_MS, any_fault, any_shape, assert_recovers, assert_undisturbed, is_whole,
        live_pods, seconds,
    },
    network::Host,
    seeds::each_seed,
};

fn new_job(seed: u64, shape: Shape) -> Resuming {
    let mut job = Resuming::new(Cluster::of(seed, shape));
    let rng = &mut job.cluster.rng;
    let save_every = rng.random_ratio(1, 4).then(|| rng.random_range(1..=5));
    job.program.settings = Settings { save_every, has_large_parts: rng.random_ratio(1, 5) };
    job.cluster.may_be_large = match job.program.settings.has_large_parts {
        true => |call| matches!(call, Operation::Send { .. } | Operation::Recv { .. }),
        false => |_| false,
    };
    println!("{shape:?} {:?}", job.program.settings);
    job
}

/// A job of 2 to 6 pods that has made its first checkpoint.
fn steady(seed: u64, max_restarts: u32) -> Resuming {
    let mut rng = StdRng::seed_from_u64(seed);
    let pods = rng.random_range(2..=6);
    let shape = Shape {
        pods,
        ranks_per_pod: rng.random_range(1..=2),
        min_pods: rng.random_range(1..=pods),
        unit_pods: 1,
        max_restarts,
        replacement: Replacement::WhileAnySurvives,
    };
    let mut job = new_job(seed, shape);
    settle(&mut job);
    job
}

/// Waits until all pods are in an epoch that has a safe checkpoint.
fn settle(job: &mut Resuming) {
    let is_settled = |job: &Resuming| {
        let safe = job.program.ledger.borrow().safe;
        is_whole(job)
            && safe.is_some_and(|id| id.epoch == job.latest.0.0)
            && staying(job).len() == job.cluster.control.shape.pods as usize
    };
    assert!(job.run_until(seconds(90), is_settled), "{:#?}", job.cluster.control.summary);
    pause(job);
}

/// The members that nothing has removed yet.
fn staying(job: &Resuming) -> Vec<Host> {
    let control = &job.cluster.control;
    let members = control.summary.roster.iter().flat_map(|roster| &roster.members);
    let wanted = members.filter(|member| member.index.0 < control.shape.pods).map(host_of);
    wanted.filter(|host| !job.deleted.contains(host) && !job.cluster.pods[*host].is_dead).collect()
}

/// Runs to some moment in the next checkpoint, which takes only milliseconds.
fn await_checkpoint(job: &mut Resuming) {
    let begun = |job: &Resuming| job.program.ledger.borrow().parts_begun();
    let before = begun(job);
    job.run_until(seconds(10), |job| begun(job) > before);
    let most_ms = *[3, 30, 200].choose(&mut job.cluster.rng).expect("times");
    let time = job.up_to(1000 * most_ms) / 1000;
    job.run_until(time, |_| false);
}

/// Many faults fall into a checkpoint, or into the restart after the last fault.
fn pause(job: &mut Resuming) {
    if job.cluster.rng.random_ratio(1, 3) {
        return await_checkpoint(job);
    }
    let most_ms = *[1, 200, 2000, 6000].choose(&mut job.cluster.rng).expect("times");
    let time = job.up_to(most_ms);
    job.run_until(time, |_| false);
}

/// The ranks are stopped for only a moment, which a random pause seldom hits.
fn pause_or_await_restart(job: &mut Resuming) {
    if job.cluster.rng.random() {
        return pause(job);
    }
    job.run_until(seconds(5), |job| staying(job).iter().any(|pod| job.ranks_of(*pod).is_empty()));
}

fn has_failed(job: &Resuming) -> bool {
    matches!(job.cluster.control.summary.outcome, Some(Outcome::Failed(_)))
}

fn restarts(job: &Resuming) -> u32 {
    job.cluster.control.summary.restarts
}

#[test]
fn under_random_faults_every_restore_is_exact_and_the_job_recovers_or_reports_a_loss() {
    each_seed(60, |seed| {
        let mut job = new_job(seed, any_shape(&mut StdRng::seed_from_u64(seed)));
        if seed % 8 != 0 {
            settle(&mut job);
        }
        let start = job.cluster.now;
        for _ in 0..job.cluster.rng.random_range(1..=6) {
            pause(&mut job);
            println!("{:?}: {}", job.cluster.now - start, any_fault(&mut job));
        }
        let losses = |job: &Resuming| job.program.ledger.borrow().losses;
        // After a few reports, a job that may use 1000 restarts has nothing new to show.
        let gives_up = |job: &Resuming| losses(job) > 3 || (losses(job) > 0 && has_failed(job));
        job.run_until(seconds(2 * LONGEST_FAULT_MS / 1000 + 10), gives_up);
        let step = job.latest;
        job.run_until(seconds(400), |job| gives_up(job) || (is_whole(job) && job.latest > step));
        if !gives_up(&job) {
            assert_recovers(&mut job, seconds(10));
            assert_undisturbed(&mut job, seconds(5));
        }
    });
}

#[test]
fn one_lost_pod_or_node_loses_no_checkpoint_and_uses_no_restart() {
    each_seed(20, |seed| {
        let mut job = steady(seed, 5);
        for _ in 0..3 {
            let (pods, seen) = (staying(&job), job.cluster.rng.random());
            let host = *pods.choose(&mut job.cluster.rng).expect("a pod");
            let node = |host: Host| &job.cluster.pods[host].member.node;
            let mut lost = pods.clone();
            lost.retain(|other| node(*other) == node(host));
            if lost == pods || job.cluster.rng.random() {
                lost = vec![host];
            }
            println!("kill pods {lost:?}, seen: {seen}");
            for host in lost {
                job.kill_pod(host, seen);
                job.after(seconds(20), move |job| job.kill_pod(host, true));
            }
            settle(&mut job);
        }
        assert_eq!((job.program.ledger.borrow().gaps, restarts(&job)), (0, 0));
    });
}

#[test]
fn a_pod_that_takes_its_unit_with_it_loses_no_checkpoint() {
    each_seed(12, |seed| {
        let shape = Shape {
            pods: 4 + seed as u32 % 2 * 2,
            ranks_per_pod: 1,
            min_pods: 2,
            unit_pods: 2,
            max_restarts: 0,
            replacement: Replacement::WhileAnySurvives,
        };
        let mut job = new_job(seed, shape);
        settle(&mut job);
        drain_any(&mut job);
        assert_nothing_lost(&mut job);
        let victim = staying(&job)[seed as usize % 4];
        job.kill_pod(victim, true);
        settle(&mut job);
        assert_eq!(job.program.ledger.borrow().gaps, 0);
    });
}

#[test]
fn a_killed_rank_uses_one_restart_and_loses_no_checkpoint() {
    each_seed(15, |seed| {
        let mut job = steady(seed, 5);
        for kills in 1..=3 {
            let mut ranks: Vec<_> =
                live_pods(&job).iter().flat_map(|pod| job.ranks_of(*pod)).collect();
            if job.cluster.rng.random_ratio(2, 3) {
                ranks = vec![*ranks.choose(&mut job.cluster.rng).expect("a rank")];
            }
            let epoch = job.latest.0;
            ranks.into_iter().for_each(|rank| job.end(rank, Ending::Signal(9)));
            assert!(job.run_until(seconds(10), |job| job.latest.0 > epoch));
            settle(&mut job);
            assert_eq!((job.program.ledger.borrow().gaps, restarts(&job)), (0, kills));
        }
    });
}

#[test]
fn kills_during_the_first_checkpoint_after_a_restore_lose_nothing_that_was_safe() {
    each_seed(10, |seed| {
        let mut job = steady(seed, 10);
        for _ in 0..5 {
            let epoch = job.latest.0;
            let host = *staying(&job).choose(&mut job.cluster.rng).expect("a pod");
            job.end(job.ranks_of(host)[0], Ending::Signal(9));
            assert!(job.run_until(seconds(10), |job| job.latest.0 > epoch));
            await_checkpoint(&mut job);
        }
        settle(&mut job);
        assert_eq!((job.program.ledger.borrow().gaps, restarts(&job)), (0, 5));
    });
}

fn assert_nothing_lost(job: &mut Resuming) {
    settle(job);
    let ledger = job.program.ledger.borrow();
    assert_eq!((ledger.gaps, ledger.steps_made_twice, restarts(job)), (0, 0, 0));
}

fn drain_any(job: &mut Resuming) {
    let pods = staying(job);
    if let Some(&host) = pods.choose(&mut job.cluster.rng) {
        println!("drain pod {host}");
        job.drain(host);
    }
}

#[test]
fn drains_make_no_step_twice_even_if_they_overlap() {
    each_seed(50, |seed| {
        let mut job = steady(seed, 5);
        drain_any(&mut job);
        for _ in 0..job.cluster.rng.random_range(0..=2) {
            pause_or_await_restart(&mut job);
            if staying(&job).len() > 1 {
                drain_any(&mut job);
            }
        }
        assert_nothing_lost(&mut job);
    });
}

#[test]
fn joins_and_scale_downs_make_no_step_twice_even_if_they_overlap() {
    each_seed(70, |seed| {
        let mut job = steady(seed, 5);
        for _ in 0..job.cluster.rng.random_range(1..=3) {
            let pods = job.cluster.rng.random_range(job.cluster.control.shape.min_pods..=7);
            println!("resize to {pods}");
            job.resize(pods);
            pause_or_await_restart(&mut job);
        }
        assert_nothing_lost(&mut job);
    });
}

#[test]
fn a_job_that_has_lost_every_pod_says_so() {
    each_seed(5, |seed| {
        let mut job = steady(seed, 5);
        job.run_until(seconds(1), |_| false);
        job.cluster.stop_operator();
        live_pods(&job).into_iter().for_each(|host| job.kill_pod(host, true));
        job.cluster.start_operator();
        assert!(job.run_until(seconds(30), |job| job.program.ledger.borrow().losses > 0));
    });
}

#[test]
fn a_job_that_restarts_again_and_again_without_a_checkpoint_ends() {
    each_seed(8, |seed| {
        // Once the restarts are used up, each crash costs a pod, whose replacement is free.
        let mut job = steady(seed, seed as u32 % 2 * 3);
        job.program.crashes_at_start = true;
        let first = job.latest.0.0;
        let is_over = |job: &Resuming| {
            let epochs = job.cluster.control.stored.as_ref().map_or(0, |last| last.epoch.0);
            let last_safe = job.program.ledger.borrow().safe.map_or(first, |id| id.epoch);
            assert!(epochs <= last_safe + u64::from(limits::FRUITLESS_RESTARTS) + 6);
            has_failed(job)
        };
        assert!(job.run_until(seconds(1000), is_over), "{:#?}", job.cluster.control.summary);
    });
}
