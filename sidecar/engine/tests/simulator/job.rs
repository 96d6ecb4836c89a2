//! A job on the cluster: Kubernetes, and the clock that drives a [`Program`] and its launchers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch, Fault, GroupInfo, Reply,
    launch::{Direction, Ending},
    roster::Roster,
};
use rand::RngExt;

use crate::{
    cluster::{Cluster, Ticket, host_of},
    network::Host,
};

pub const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a launcher gives ranks that the job has no more use for.
pub const GRACE: Duration = Duration::from_secs(10);
const RECONCILE: Duration = Duration::from_millis(700);

type Cue<P> = Box<dyn FnOnce(&mut Job<P>)>;

/// The ranks' processes and their launchers.
pub trait Program: Default + 'static {
    fn is_running(&self, rank: usize) -> bool;
    /// A launcher acts on what its sidecar says.
    fn follow(job: &mut Job<Self>, host: Host, direction: Direction);
    /// A rank acts on the result of a call.
    fn go_on(job: &mut Job<Self>, rank: usize, ticket: Ticket, result: Result<Reply, Fault>);
    /// Something other than its launcher ends a rank.
    fn end(job: &mut Job<Self>, rank: usize, ending: Ending);
    /// A launcher gets the signal that stops its pod.
    fn drain(job: &mut Job<Self>, host: Host);
}

pub struct Job<P> {
    pub cluster: Cluster,
    pub program: P,
    /// Calls that failed.
    pub errors: u64,
    /// The last step that was committed, its epoch, and the ranks in that.
    pub latest: (Epoch, u64, u32),
    /// Pods that Kubernetes has been told to remove, or has seen end.
    pub deleted: BTreeSet<Host>,
    worlds: BTreeMap<Epoch, Arc<Roster>>,
    cues: BTreeMap<(Instant, u64), Cue<P>>,
    counter: u64,
}

impl<P: Program> Job<P> {
    pub fn new(cluster: Cluster) -> Self {
        let mut job = Self {
            cluster,
            program: P::default(),
            errors: 0,
            latest: (Epoch(0), 0, 0),
            deleted: BTreeSet::new(),
            worlds: BTreeMap::new(),
            cues: BTreeMap::new(),
            counter: 0,
        };
        job.reconcile();
        job
    }

    pub fn after(&mut self, time: Duration, cue: impl FnOnce(&mut Self) + 'static) {
        self.counter += 1;
        self.cues.insert((self.cluster.now + time, self.counter), Box::new(cue));
    }

    pub fn up_to(&mut self, most_ms: u64) -> Duration {
        Duration::from_millis(self.cluster.rng.random_range(0..most_ms))
    }

    /// Returns false if the time passed first.
    pub fn run_until(&mut self, time: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.cluster.now + time;
        while !done(self) {
            let next_cue =
                self.cues.first_key_value().map(|((at, _), _)| *at).filter(|at| *at <= end);
            if let Some((host, direction)) = self.cluster.directions.pop_front() {
                if !self.cluster.pods[host].is_dead {
                    P::follow(self, host, direction);
                }
            } else if let Some((ticket, (rank, result))) = self.cluster.results.pop_first() {
                P::go_on(self, rank, ticket, result);
            } else if !self.cluster.step(next_cue.unwrap_or(end)) {
                let Some((_, cue)) = next_cue.and_then(|_| self.cues.pop_first()) else {
                    return false;
                };
                cue(self);
            }
        }
        true
    }

    pub fn ranks_of(&self, host: Host) -> Vec<usize> {
        let per_pod = self.cluster.ranks_per_pod;
        (host * per_pod..(host + 1) * per_pod)
            .filter(|rank| self.program.is_running(*rank))
            .collect()
    }

    pub fn end(&mut self, rank: usize, ending: Ending) {
        P::end(self, rank, ending);
    }

    /// At most one world makes progress in an epoch.
    pub fn check_world(&mut self, rank: usize, place: GroupInfo) {
        let host = rank / self.cluster.ranks_per_pod;
        if let Some(roster) =
            self.cluster.pods[host].peers.as_ref().filter(|roster| roster.epoch == place.epoch)
        {
            let known = self.worlds.entry(place.epoch).or_insert(roster.clone());
            assert!(
                Arc::ptr_eq(known, roster) || known == roster,
                "epoch {} has two worlds",
                place.epoch
            );
            assert_eq!((known.size(), host_of(known.home(place.rank))), (place.size, host));
        }
    }

    /// If it is not `seen`, its node has vanished, and Kubernetes still shows it running.
    pub fn kill_pod(&mut self, host: Host, seen: bool) {
        self.ranks_of(host).into_iter().for_each(|rank| self.end(rank, Ending::Signal(9)));
        self.cluster.pods[host].is_dead = true;
        if seen {
            self.cluster.hang_up(host);
            self.deleted.insert(host);
        }
    }

    pub fn drain(&mut self, host: Host) {
        if self.deleted.insert(host) {
            P::drain(self, host);
            // The pod's grace period. The API server forgets it even if its node does not answer.
            self.after(Duration::from_secs(30), move |job| job.kill_pod(host, true));
        }
    }

    pub fn resize(&mut self, pods: u32) {
        self.cluster.control.shape.pods = pods;
        let shape = self.cluster.control.shape;
        self.cluster.change(|membership| membership.reshape(shape));
    }

    /// The part of the operator and the Job controller.
    fn reconcile(&mut self) {
        let wanted = self.cluster.control.shape.pods;
        let given_up: Vec<_> = self.cluster.control.summary.given_up.iter().map(host_of).collect();
        let pods = || self.cluster.pods.iter().zip(0..);
        let surplus = pods().filter(|(pod, _)| pod.member.index.0 >= wanted).map(|(_, host)| host);
        surplus.chain(given_up).collect::<Vec<_>>().into_iter().for_each(|host| self.drain(host));

        let (gone, live): (Vec<_>, Vec<_>) =
            (0..self.cluster.pods.len()).partition(|host| self.deleted.contains(host));
        let gone: Vec<_> =
            gone.into_iter().filter(|host| self.cluster.pods[*host].is_dead).collect();
        self.cluster.change(|membership| {
            gone.iter().for_each(|host| _ = membership.lose(&host.to_string(), "it has ended"))
        });
        let taken: BTreeSet<_> =
            live.iter().map(|host| self.cluster.pods[*host].member.index).collect();
        for index in (0..wanted).map(PodIndex).filter(|index| !taken.contains(index)) {
            self.cluster.add_pod(index);
        }
        self.after(RECONCILE, Self::reconcile);
    }
}
