//! Regroups that wait for more pods than the coordinator lists.

use std::time::Duration;

use paceline_core::{Rank, RankSet};
use paceline_protocol::{Epoch, GroupId, Operation};

use crate::{
    cluster::{Cluster, Ticket},
    work::Group,
};

const PODS: usize = 48;

fn running_job() -> Cluster {
    let mut cluster = Cluster::new(0, PODS, 1);
    let world = Group::world(&cluster);
    let calls = world.allreduce(&mut cluster, &world.members, 3, None);
    crate::succeed(&mut cluster, calls);
    cluster
}

fn regroup(cluster: &mut Cluster, rank: usize, seconds: u64) -> Ticket {
    cluster.epochs.insert(rank, Epoch(1));
    let timeout = Some(Duration::from_secs(seconds));
    cluster.call(rank, GroupId::WORLD, Operation::Regroup, None, timeout)
}

#[test]
fn every_timeout_names_the_one_rank_that_never_called_regroup() {
    let (mut cluster, late) = (running_job(), 29);
    let mut tickets = Vec::new();
    // The first calls have timed out long before the last ones do.
    for rank in (0..PODS).filter(|rank| *rank != late) {
        tickets.push(regroup(&mut cluster, rank, 5));
        cluster.run_for(Duration::from_millis(90));
    }
    // This rank begins to wait while dozens of pods are not ready.
    assert!(cluster.wait(tickets.remove(0)).is_err());
    cluster.run_for(Duration::from_secs(3));
    tickets.push(regroup(&mut cluster, 0, 1));
    for ticket in tickets {
        let fault = cluster.wait(ticket).expect_err("a timeout");
        assert_eq!(fault.ranks, RankSet::of(Rank(late as u32)), "{fault}");
    }
}

#[test]
fn after_a_timeout_the_job_goes_on_without_more_ranks_than_can_be_named() {
    let (mut cluster, punctual) = (running_job(), 0..20);
    let tickets: Vec<_> = punctual.clone().map(|rank| regroup(&mut cluster, rank, 5)).collect();
    for ticket in tickets {
        let fault = cluster.wait(ticket).expect_err("a timeout");
        assert!(fault.ranks.is_empty() && fault.detail.contains("more than 16 pods"), "{fault}");
    }
    let tickets: Vec<_> = punctual.clone().map(|rank| regroup(&mut cluster, rank, 5)).collect();
    tickets.into_iter().for_each(|ticket| _ = cluster.wait(ticket).expect("the next epoch"));
    let roster = cluster.control.stored.as_ref().expect("a roster");
    assert!(roster.members.iter().map(crate::cluster::host_of).eq(punctual));
    // Each pod was sent the second roster as a change.
    assert!(cluster.pods.iter().all(|pod| pod.stream.sent.whole_rosters == 1));
}
