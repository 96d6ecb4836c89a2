//! What the pods of a large job are told. A round follows every single event, which causes the most
//! announcements that can be.

use std::{net::Ipv4Addr, time::Instant};

use paceline_coordinator::{Announcer, Membership, Replacement, Shape};
use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    roster::{Announcement, LISTED_PODS, Member, Progress, PublicKey, Report, Standing},
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

struct Stream {
    announcer: Announcer,
    progress: Progress,
    /// The number and the bytes of its announcements, apart from whole rosters.
    sent: [usize; 2],
    whole_rosters: usize,
}

struct Job {
    membership: Membership,
    streams: Vec<Stream>,
    epoch: Epoch,
    now: Instant,
}

fn key(pod: u32) -> PublicKey {
    let mut key = [0; 32];
    key[..4].copy_from_slice(&pod.to_le_bytes());
    PublicKey(key)
}

fn shuffled(pods: std::ops::Range<u32>) -> Vec<u32> {
    let mut pods = Vec::from_iter(pods);
    pods.shuffle(&mut StdRng::seed_from_u64(0));
    pods
}

impl Job {
    /// Pod 0 has a sidecar of release 0.1.0.
    fn start(pods: u32, min_pods: u32) -> Self {
        let replacement = Replacement::WhileAnySurvives;
        let shape =
            Shape { pods, ranks_per_pod: 2, min_pods, unit_pods: 1, max_restarts: 0, replacement };
        let membership = Membership::new(shape, Epoch(0));
        let mut job =
            Self { membership, streams: Vec::new(), epoch: Epoch(0), now: Instant::now() };
        (0..pods).for_each(|pod| job.add(pod, Report { awaits_start: true, ..Report::default() }));
        assert_eq!(job.epoch, Epoch(1));
        job.work(0..pods);
        job
    }

    fn add(&mut self, pod: u32, report: Report) {
        let member = Member {
            index: PodIndex(pod),
            name: pod.to_string(),
            node: "n".into(),
            zone: String::new(),
            address: Ipv4Addr::LOCALHOST.into(),
            ports: vec![1],
            key: key(pod),
        };
        self.membership.register(member, self.now).expect("a new pod");
        self.membership.report(key(pod), report, self.now);
        let announcer = Announcer::new(key(pod), pod != 0, None);
        let progress = Progress::default();
        self.streams.push(Stream { announcer, progress, sent: [0; 2], whole_rosters: 0 });
        self.round();
    }

    fn round(&mut self) {
        while let Some(roster) = self.membership.decide(self.now) {
            self.epoch = roster.epoch;
            self.membership.commit(roster, self.now);
        }
        let view = self.membership.view(self.now);
        for stream in &mut self.streams {
            for line in stream.announcer.catch_up(&view) {
                match line.announcement() {
                    Announcement::Roster(_) => {
                        stream.whole_rosters += 1;
                        continue;
                    }
                    Announcement::Progress(progress) => stream.progress = progress.clone(),
                    _ => {}
                }
                stream.sent = [stream.sent[0] + 1, stream.sent[1] + line.bytes().len()];
            }
        }
    }

    fn work(&mut self, pods: std::ops::Range<u32>) {
        for pod in pods {
            let report = Report { epoch: self.epoch, ..Report::default() };
            self.membership.report(key(pod), report, self.now);
        }
        self.round();
    }

    fn stand(&mut self, pod: u32, standing: Standing) {
        let report = Report { epoch: self.epoch, standing, ..Report::default() };
        self.membership.report(key(pod), report, self.now);
        self.round();
    }

    fn lose(&mut self, pod: u32) {
        self.membership.lose(&pod.to_string(), "it was deleted");
        self.round();
    }

    fn told(&self, pod: usize) -> &Progress {
        &self.streams[pod].progress
    }
}

#[test]
fn what_a_pod_is_sent_in_a_whole_job_grows_no_faster_than_the_logarithm_of_its_size() {
    let most_sent = |pods: u32| {
        let mut job = Job::start(pods, pods - 1);
        job.lose(pods - 1);
        shuffled(0..pods - 1).into_iter().for_each(|pod| job.stand(pod, Standing::Ready));
        assert_eq!(job.epoch, Epoch(2));
        job.work(0..pods - 1);
        for pod in shuffled(0..pods - 1) {
            job.stand(pod, Standing::Finishing { reason: format!("rank {} has exited", 2 * pod) });
            job.stand(pod, Standing::Finished);
        }
        assert!(job.membership.view(job.now).summary.outcome.is_some());
        let (released, compact) = job.streams.split_first().expect("pods");
        assert_eq!(released.whole_rosters, 2);
        assert!(compact.iter().all(|stream| stream.whole_rosters == 1));
        [0, 1].map(|what| compact.iter().map(|stream| stream.sent[what]).max().expect("pods"))
    };
    let (small, large) = (most_sent(1 << 6), most_sent(1 << 10));
    println!("announcements and bytes: {small:?} with 64 pods, {large:?} with 1,024");
    assert!(small.iter().zip(large).all(|(small, large)| large * 6 <= small * 10));
}

#[test]
fn among_many_awaited_pods_the_one_that_never_asked_is_listed_and_each_knows_of_itself() {
    let mut job = Job::start(64, 2);
    job.stand(1, Standing::Ready);
    assert!(job.told(1).waits_for_many && job.told(1).waiting_for.is_empty());
    assert_eq!(job.told(2).waiting_for, [PodIndex(2)]);
    assert_eq!((job.told(0).waiting_for.len(), job.told(0).waits_for_many), (63, false));

    (0..63).for_each(|pod| job.stand(pod, Standing::Ready));
    // Their regroups time out.
    (2..63).for_each(|pod| job.stand(pod, Standing::Working));
    assert_eq!(job.told(1).waiting_for, [PodIndex(63)]);
}

#[test]
fn the_loss_of_a_working_pod_is_listed_however_many_others_are_gone() {
    let mut job = Job::start(64, 2);
    for pod in 10..40 {
        job.stand(pod, Standing::Ready);
        job.lose(pod);
    }
    job.lose(50);
    assert_eq!(job.told(1).gone.len(), LISTED_PODS);
    assert!(job.told(1).gone.iter().any(|(pod, _)| *pod == PodIndex(50)));
    assert_eq!(job.told(0).gone.len(), 31);
}

#[test]
fn many_joiners_are_announced_a_few_times() {
    let mut job = Job::start(4, 2);
    let replacement = Replacement::WhileAnySurvives;
    let (ranks_per_pod, unit_pods, max_restarts) = (2, 1, 0);
    let shape =
        Shape { pods: 204, ranks_per_pod, min_pods: 2, unit_pods, max_restarts, replacement };
    job.membership.reshape(shape);
    let mut counts = Vec::new();
    for pod in 4..204 {
        job.add(pod, Report { epoch: job.epoch, standing: Standing::Ready, ..Report::default() });
        counts.push(job.told(1).joiners);
    }
    counts.dedup();
    assert_eq!(counts, Vec::from_iter((1..=16).chain([32, 64, 128])));
}
