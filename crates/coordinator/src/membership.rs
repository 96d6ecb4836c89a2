//! Who is in the job, epoch by epoch.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_protocol::{
    Epoch,
    roster::{Member, Progress, Roster, Standing},
};

/// How long a pod that a verdict named has to ask for the next epoch, before the others go on
/// without it. A pod that nobody suspects is waited for: slowness is not failure.
const SUSPECT_GRACE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub pods: u32,
    pub ranks_per_pod: u32,
    /// The fewest pods that may form an epoch.
    pub min_pods: u32,
}

#[derive(Debug, Default)]
struct Pod {
    member: Option<Member>,
    standing: Standing,
    gone: Option<String>,
    suspected_since: Option<Instant>,
}

impl Pod {
    /// Why it can be in no later epoch.
    fn out(&self) -> Option<&str> {
        match &self.standing {
            Standing::Retired { reason } => Some(reason),
            _ => self.gone.as_deref(),
        }
    }

    fn is_ready(&self, current: Epoch) -> bool {
        match self.standing {
            _ if current == Epoch(0) => self.member.is_some(),
            Standing::Regrouping { epoch, .. } => epoch == current,
            _ => false,
        }
    }
}

#[derive(Debug)]
pub struct Membership {
    shape: Shape,
    /// The members of the current epoch; before the first, all pods.
    pods: BTreeMap<PodIndex, Pod>,
    roster: Option<Arc<Roster>>,
}

impl Membership {
    pub fn new(shape: Shape) -> Self {
        let pods = (0..shape.pods).map(|index| (PodIndex(index), Pod::default())).collect();
        Self { shape, pods, roster: None }
    }

    pub fn roster(&self) -> Option<&Arc<Roster>> {
        self.roster.as_ref()
    }

    fn epoch(&self) -> Epoch {
        self.roster.as_ref().map_or(Epoch(0), |roster| roster.epoch)
    }

    /// A sidecar may register again, after losing its stream, but only as what it was.
    pub fn register(&mut self, member: Member) -> Result<(), String> {
        let index = member.index;
        let twin = |(other, pod): (&PodIndex, &Pod)| {
            *other != index && pod.member.as_ref().is_some_and(|known| known.key == member.key)
        };
        if self.pods.iter().any(twin) {
            return Err("another pod has registered with this key".into());
        }
        let pod =
            self.pods.get_mut(&index).ok_or_else(|| format!("pod {index} is not in the job"))?;
        if *pod.member.get_or_insert_with(|| member.clone()) != member {
            return Err(format!("another sidecar has registered as pod {index}"));
        }
        Ok(())
    }

    pub fn set_standing(&mut self, index: PodIndex, standing: Standing, now: Instant) {
        let current = self.epoch();
        let Some(pod) = self.pods.get_mut(&index).filter(|pod| pod.out().is_none()) else { return };
        pod.standing = standing.clone();
        if let Standing::Regrouping { epoch, suspects } = standing
            && epoch == current
        {
            for suspect in suspects {
                self.pods
                    .entry(suspect)
                    .and_modify(|pod| pod.suspected_since = pod.suspected_since.or(Some(now)));
            }
        }
    }

    /// The pod's sidecar is known to be gone.
    pub fn lose(&mut self, index: PodIndex, reason: String) {
        if let Some(pod) = self.pods.get_mut(&index) {
            pod.gone.get_or_insert(reason);
        }
    }

    fn candidates(&self) -> impl Iterator<Item = (&PodIndex, &Pod)> {
        self.pods.iter().filter(|(_, pod)| pod.out().is_none())
    }

    /// Commits the next epoch if it is due. Otherwise returns when it will be, if nothing changes.
    pub fn decide(&mut self, now: Instant) -> Option<Instant> {
        let current = self.epoch();
        let (ready, lagging): (Vec<_>, Vec<_>) =
            self.candidates().map(|(_, pod)| pod).partition(|pod| pod.is_ready(current));
        if (ready.len() as u32) < self.shape.min_pods {
            return None;
        }
        let due = lagging
            .iter()
            .try_fold(now, |due, pod| Some(due.max(pod.suspected_since? + SUSPECT_GRACE)))?;
        if due > now {
            return Some(due);
        }
        let members: Vec<Member> = ready.iter().filter_map(|pod| pod.member.clone()).collect();
        let fresh = |member: &Member| {
            (member.index, Pod { member: Some(member.clone()), ..Pod::default() })
        };
        self.pods = members.iter().map(fresh).collect();
        let (epoch, ranks_per_pod) = (Epoch(current.0 + 1), self.shape.ranks_per_pod);
        self.roster = Some(Arc::new(Roster { epoch, ranks_per_pod, members }));
        None
    }

    pub fn progress(&self) -> Progress {
        let (epoch, min_pods) = (self.epoch(), self.shape.min_pods);
        let out = || self.pods.iter().filter_map(|(index, pod)| Some((*index, pod.out()?)));
        let remaining = self.candidates().count();
        let impasse = out().next().filter(|_| (remaining as u32) < min_pods).map(|(index, reason)| {
            format!("the job needs {min_pods} pods and has {remaining} left; in pod {index}, {reason}")
        });
        // Only pods that wait want to know, and a working job should cause no traffic.
        let anyone_waits = self.candidates().any(|(_, pod)| pod.is_ready(epoch));
        let lagging = self.candidates().filter(|(_, pod)| anyone_waits && !pod.is_ready(epoch));
        Progress {
            epoch,
            gone: self
                .pods
                .iter()
                .filter_map(|(index, pod)| Some((*index, pod.gone.clone()?)))
                .collect(),
            retired: out().map(|(index, _)| index).collect(),
            waiting_for: lagging.map(|(index, _)| *index).collect(),
            impasse,
        }
    }
}

#[cfg(test)]
mod tests {
    use paceline_protocol::roster::PublicKey;

    use super::*;

    fn member(index: u32) -> Member {
        Member {
            index: PodIndex(index),
            name: index.to_string(),
            node: "node".into(),
            address: [127, 0, 0, 1].into(),
            ports: vec![9000],
            key: PublicKey([index as u8; 32]),
        }
    }

    fn running(pods: u32, min_pods: u32, now: Instant) -> Membership {
        let mut job = Membership::new(Shape { pods, ranks_per_pod: 2, min_pods });
        for index in 0..pods {
            assert_eq!(job.roster(), None, "the first epoch waits for every pod");
            job.register(member(index)).unwrap();
            job.decide(now);
        }
        job
    }

    fn regroup(
        job: &mut Membership,
        pods: &[u32],
        suspects: &[u32],
        now: Instant,
    ) -> Option<Instant> {
        for &pod in pods {
            let suspects = suspects.iter().copied().map(PodIndex).collect();
            job.set_standing(
                PodIndex(pod),
                Standing::Regrouping { epoch: Epoch(1), suspects },
                now,
            );
        }
        job.decide(now)
    }

    fn state(job: &Membership) -> (u64, Vec<u32>) {
        let roster = job.roster().unwrap();
        (roster.epoch.0, roster.members.iter().map(|member| member.index.0).collect())
    }

    #[test]
    fn survivors_regroup_without_a_retired_pod_once_all_of_them_ask() {
        let now = Instant::now();
        let mut job = running(4, 2, now);
        job.set_standing(PodIndex(0), Standing::Retired { reason: "rank 1 crashed".into() }, now);
        regroup(&mut job, &[1, 3], &[0], now + Duration::from_secs(3600));
        assert_eq!(job.progress().waiting_for, [PodIndex(2)]);
        assert_eq!(state(&job), (1, vec![0, 1, 2, 3]));
        regroup(&mut job, &[2], &[0], now + Duration::from_secs(7200));
        assert_eq!(state(&job), (2, vec![1, 2, 3]));

        regroup(&mut job, &[1, 2, 3], &[], now);
        assert_eq!(state(&job).0, 2, "a request from an older epoch counts for nothing");
    }

    #[test]
    fn a_suspect_is_dropped_only_after_its_grace() {
        let now = Instant::now();
        let mut job = running(3, 2, now);
        assert_eq!(regroup(&mut job, &[0, 2], &[1], now), Some(now + SUSPECT_GRACE));
        assert_eq!(state(&job).0, 1);
        job.decide(now + SUSPECT_GRACE);
        assert_eq!(state(&job), (2, vec![0, 2]));
        assert!(job.register(member(1)).is_err());

        let mut job = running(3, 2, now);
        regroup(&mut job, &[0, 1, 2], &[1], now);
        assert_eq!(state(&job), (2, vec![0, 1, 2]));
    }

    #[test]
    fn too_few_pods_is_an_impasse_that_says_why() {
        let now = Instant::now();
        let mut job = running(2, 2, now);
        job.lose(PodIndex(1), "its sidecar was killed".into());
        regroup(&mut job, &[0], &[1], now + SUSPECT_GRACE);
        assert_eq!(state(&job).0, 1);
        let impasse = job.progress().impasse.unwrap();
        assert_eq!(
            impasse,
            "the job needs 2 pods and has 1 left; in pod 1, its sidecar was killed"
        );
    }

    #[test]
    fn a_place_belongs_to_the_first_key_that_takes_it() {
        let mut job = running(2, 2, Instant::now());
        assert_eq!(job.register(member(1)), Ok(()));
        assert!(job.register(Member { key: PublicKey([9; 32]), ..member(1) }).is_err());
        assert!(job.register(member(2)).is_err());
    }
}
