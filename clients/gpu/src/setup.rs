//! Making a group's NCCL communicators, one in each pod, through the sidecars.

use std::{env, time::Duration};

use paceline::{
    Communicator, Error, ErrorKind, Rank, RankSet, Result,
    raw::{Operation, Request},
};
use serde::{Deserialize, Serialize};

use crate::{
    driver::Gpu,
    nccl::{self, Comm},
    plan::Place,
    roll_call::{Attempt, Failure, RollCall},
};

/// What each rank tells all others, as a line of JSON.
#[derive(Serialize, Deserialize)]
struct Card {
    world_rank: u32,
    gpu: [u8; 16],
    /// NCCL has been told to let ranks share a GPU, which serves tests only.
    may_share: bool,
    /// NCCL's version, and from a pod's first rank an id; or why the rank has none.
    nccl: std::result::Result<(String, Vec<u8>), String>,
}

pub struct Links {
    pub nccl: Comm,
    /// This rank and those in its position in the other pods.
    pub column: Communicator,
}

/// The NCCL communicator in the result can be used once it is idle.
pub fn connect(gpu: &'static Gpu, roll: &mut RollCall) -> Attempt<Links> {
    let place = Place::new(roll.twin().info());
    let mut line = serde_json::to_vec(&own_card(gpu, roll.twin().info().world_rank, place))
        .expect("a card is JSON");
    line.push(b'\n');
    let gathering = roll.twin().start_allgather(line)?;
    roll.outside(|| gathering.done())?;
    let lines = gathering.wait().map_err(|error| roll.explain(error))?;
    let cards: Vec<Card> = serde_json::Deserializer::from_slice(&lines)
        .into_iter()
        .map_while(|card| card.ok())
        .collect();
    let id = check_cards(&cards, place).map_err(Failure::Common)?;

    let split = Operation::Split { color: Some(place.position as i64), key: None };
    let timeout = Some(roll.time_left());
    let splitting = roll.twin().start(Request { timeout, ..Request::new(split) })?;
    roll.outside(|| splitting.wait_for(Duration::ZERO))?;
    let column = splitting.wait().map_err(|error| roll.explain(error))?.communicator;

    let nccl = Comm::start(gpu, id, place.position as u32, place.per_pod as u32)?;
    Ok(Links { nccl, column: column.expect("a split with a color gives a communicator") })
}

fn own_card(gpu: &Gpu, world_rank: Rank, place: Place) -> Card {
    let id = || if place.position == 0 { nccl::unique_id(gpu) } else { Ok(Vec::new()) };
    let nccl =
        nccl::version().and_then(|version| Ok((version, id()?))).map_err(|error| error.detail);
    let may_share = env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value == "1")
        || env::var_os("NCCL_HOSTID").is_some();
    Card { world_rank: world_rank.0, gpu: gpu.uuid, may_share, nccl }
}

/// Returns this pod's NCCL id. Every rank checks every pod, so that all ranks get the same error.
fn check_cards(cards: &[Card], place: Place) -> Result<&[u8]> {
    let refuse = |at_fault: &[&Card], what: String| {
        let ranks: RankSet = at_fault.iter().map(|card| Rank(card.world_rank)).collect();
        Error::new(ErrorKind::Usage, ranks.clone(), format!("cannot set up NCCL: {ranks} {what}"))
    };
    if cards.len() != place.size() as usize {
        return Err(Error::usage(
            "cannot set up NCCL: the ranks have different releases of Paceline",
        ));
    }
    let mut ids = Vec::new();
    for pod in cards.chunks(place.per_pod) {
        let mut loaded = Vec::new();
        for (at, card) in pod.iter().enumerate() {
            let (version, id) =
                card.nccl.as_ref().map_err(|cause| refuse(&[card], format!("says: {cause}")))?;
            loaded.push((version, id));
            if version != loaded[0].0 {
                let what = format!("have NCCL {} and {version}, and need the same", loaded[0].0);
                return Err(refuse(&[&pod[0], card], what));
            }
            let shares =
                |other: &&Card| other.gpu == card.gpu && !(other.may_share && card.may_share);
            if let Some(other) = pod[..at].iter().find(shares) {
                let what = "use the same GPU; give each its own, as with torch.cuda.set_device(local_rank)";
                return Err(refuse(&[other, card], what.into()));
            }
        }
        ids.push(loaded[0].1);
    }
    Ok(ids[place.rank.index() / place.per_pod])
}
