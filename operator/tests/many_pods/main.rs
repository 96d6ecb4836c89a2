//! The operator's program coordinates a job of stand-in sidecars, against a mock API server.
//! `benches/many_pods.rs` measures the same job at its largest size.

mod rig;

use rig::Rig;

#[tokio::test]
async fn a_job_starts_regroups_outlives_its_operator_and_ends() {
    // Every fourth sidecar registers as those of release 0.1.0 do, and accepts only their messages.
    let mut rig = Rig::new(40, |index| index % 4 != 3).await;
    rig.start().await;
    rig.settle().await;
    assert_eq!(rig.stored_roster().0, 1);
    assert_eq!(rig.survey(100_000).await, 39);
    rig.lose_pod_and_regroup().await;
    rig.replace_operator().await;
    rig.lose_pod_and_regroup().await;
    rig.finish().await;

    for (index, heard) in rig.heard() {
        let expected = if index % 4 != 3 { (1, 2) } else { (4, 0) };
        assert_eq!((heard.whole_rosters, heard.roster_changes), expected, "pod {index}");
    }
}
