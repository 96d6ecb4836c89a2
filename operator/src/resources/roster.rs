//! The `CollectiveRoster` resource, which stores a job's latest roster for the next leader.
//!
//! A roster is stored as JSON, in format 1, unless that is large. So operators that know only that
//! format can take over all but the largest jobs. Those use format 2, which is in `packed`.

use anyhow::{bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use paceline_protocol::roster::Roster;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::packed;

const JSON_FORMAT: u32 = 1;
/// The newest format.
pub const FORMAT: u32 = 2;
const JSON_BYTES: usize = 512 << 10;
/// etcd takes 1,536 KiB in one request, and the object's metadata needs some of that.
const PACKED_BYTES: usize = 1472 << 10;

#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "paceline.dev",
    version = "v1alpha1",
    kind = "CollectiveRoster",
    namespaced,
    doc = "The operator's record of which pods are members of a job. Its name is the UID of the job's Indexed Job. Only the operator should change it.",
    annotation("helm.sh/resource-policy", "keep")
)]
pub struct StoredRoster {
    /// The version of the format that the roster field is written in.
    pub format: u32,
    /// The start time of the run that the roster belongs to. A job that is suspended and resumed begins a new run.
    pub attempt: Time,
    /// The membership epoch and its member pods. Format 1 is JSON, and format 2 is compressed.
    roster: String,
}

impl StoredRoster {
    /// Fails if the roster is too large for Kubernetes.
    pub fn new(attempt: Time, roster: &Roster) -> anyhow::Result<Self> {
        let json = serde_json::to_string(roster)?;
        if json.len() <= JSON_BYTES {
            return Ok(Self { format: JSON_FORMAT, attempt, roster: json });
        }
        let text = packed::pack(roster)?;
        ensure!(
            text.len() <= PACKED_BYTES,
            "the roster of {} pods takes {} KiB when compressed, and Kubernetes can store only {} KiB; \
             use fewer pods, or shorter names for the pods and nodes",
            roster.members.len(),
            text.len().div_ceil(1024),
            PACKED_BYTES >> 10
        );
        Ok(Self { format: FORMAT, attempt, roster: text })
    }

    pub fn read(&self) -> anyhow::Result<Roster> {
        let roster: Roster = match self.format {
            JSON_FORMAT => serde_json::from_str(&self.roster)?,
            FORMAT => packed::unpack(&self.roster)?,
            newer => {
                bail!("the stored roster has format {newer}, which only a newer operator can read")
            }
        };
        roster.check()?;
        Ok(roster)
    }
}

#[cfg(test)]
pub mod tests {
    use paceline_core::PodIndex;
    use paceline_protocol::{
        Epoch, limits,
        roster::{Member, Milestone, PublicKey},
    };
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::resources::job::MAX_PODS;

    const ETCD_BYTES: usize = 1536 << 10;
    const LONGEST_NAME: usize = 253;

    /// Each pod has a node of its own, 16 lanes, and an address, ports and a key that are random.
    /// All names have the greatest length, and end in this many random characters.
    pub fn largest(pods: u32, random_in_pod: usize, random_in_node: usize) -> Roster {
        const CHARACTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789-.";
        let rng = &mut StdRng::seed_from_u64(0);
        let name = |rng: &mut StdRng, random: usize| {
            let end = (0..random).map(|_| CHARACTERS[rng.random_range(0..CHARACTERS.len())]);
            let start = CHARACTERS.iter().copied().cycle().take(LONGEST_NAME - random);
            start.chain(end).map(char::from).collect()
        };
        let member = |index| Member {
            index: PodIndex(index),
            name: name(rng, random_in_pod),
            node: name(rng, random_in_node),
            zone: format!("{:z>63}", index % 3),
            address: rng.random::<[u8; 16]>().into(),
            ports: (0..limits::LANES).map(|_| rng.random()).collect(),
            key: PublicKey(rng.random()),
        };
        Roster {
            epoch: Epoch(7),
            ranks_per_pod: 4,
            restarts: 2,
            members: (0..pods).map(member).collect(),
            milestone: Some(Milestone { training: 1, steps: 1000 }),
            resumption: None,
        }
    }

    fn store(roster: &Roster) -> anyhow::Result<StoredRoster> {
        StoredRoster::new(Time(Default::default()), roster)
    }

    #[test]
    fn the_largest_job_fits_etcd_whatever_its_nodes_are_called() {
        // The Job controller ends a pod's name with its index and five random characters.
        for (random_in_node, most_bytes) in [(63, ETCD_BYTES / 2), (LONGEST_NAME, ETCD_BYTES)] {
            let roster = largest(MAX_PODS, 10, random_in_node);
            let stored = store(&roster).unwrap();
            let bytes = serde_json::to_vec(&stored).unwrap().len();
            println!("{} KiB with {random_in_node} random characters", bytes >> 10);
            assert!(bytes < most_bytes, "{bytes}");
            assert!(stored.read().unwrap() == roster);
        }
    }

    #[test]
    fn a_roster_that_cannot_fit_is_refused_with_advice() {
        let error = store(&largest(MAX_PODS, LONGEST_NAME, LONGEST_NAME)).unwrap_err();
        assert!(error.to_string().contains("shorter names"), "{error}");
    }

    #[test]
    fn a_roster_of_hundreds_of_pods_is_stored_as_older_operators_read_it() {
        let roster = largest(512, 10, 63);
        let stored = store(&roster).unwrap();
        assert_eq!(stored.format, 1);
        assert!(serde_json::from_str::<Roster>(&stored.roster).unwrap() == roster);
    }

    #[test]
    fn a_damaged_roster_is_an_error() {
        let whole = packed::pack(&largest(2, 10, 10)).unwrap();
        for length in 0..whole.len() - 4 {
            assert!(packed::unpack(&whole[..length]).is_err());
        }
    }
}
