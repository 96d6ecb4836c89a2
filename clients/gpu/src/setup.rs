//! Making a group's NCCL communicators, one in each pod, through the sidecars.

use std::{env, io::Write, sync::Once, time::Duration};

use paceline::{
    Communicator, Error, ErrorKind, Rank, RankSet,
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
    nccl: Result<(String, Vec<u8>), String>,
    /// The user has named a file for NCCL, and it is not NCCL.
    is_misnamed: bool,
}

/// Splits the twin. `twin` may belong to either session.
pub fn split(twin: &Communicator, color: usize, roll: &RollCall) -> Attempt<Communicator> {
    let split = Operation::Split { color: Some(color as i64), key: None };
    let splitting =
        twin.start(Request { timeout: Some(roll.time_left()), ..Request::new(split) })?;
    roll.outside(|| splitting.wait_for(Duration::ZERO))?;
    let group = splitting.wait().map_err(|error| roll.explain(error))?.communicator;
    Ok(group.expect("a split with a color gives a communicator"))
}

/// Returns the pod's NCCL communicator, which can be used once it is idle, and this rank's column.
/// If any pod cannot use NCCL, all ranks get `None`.
pub fn connect(gpu: &'static Gpu, roll: &RollCall) -> Attempt<Option<(Comm, Communicator)>> {
    let twin = roll.twin();
    let place = Place::new(twin.info());
    let card = own_card(gpu, twin.info().world_rank, place);
    let mut line = serde_json::to_vec(&card).expect("a card is JSON");
    line.push(b'\n');
    let gathering = twin.start_allgather(line)?;
    roll.outside(|| gathering.done())?;
    let lines = gathering.wait().map_err(|error| roll.explain(error))?;
    let cards: Vec<Card> = serde_json::Deserializer::from_slice(&lines)
        .into_iter()
        .map_while(|card| card.ok())
        .collect();
    refuse_mistakes(&cards, place).map_err(Failure::Common)?;
    let id = match find_id(&cards, place) {
        Ok(id) => id,
        Err(obstacle) => {
            static WARNING: Once = Once::new();
            if place.rank == Rank(0) {
                let warning = format!(
                    "paceline: calls on GPUs go through host memory instead of NCCL, which is slower: {obstacle}\n"
                );
                WARNING.call_once(|| drop(std::io::stderr().write_all(warning.as_bytes())));
            }
            return Ok(None);
        }
    };
    let column = split(&twin, place.position, roll)?;
    Ok(Some((Comm::start(gpu, id, place.position as u32, place.per_pod as u32)?, column)))
}

fn own_card(gpu: &Gpu, world_rank: Rank, place: Place) -> Card {
    let id = || if place.position == 0 { nccl::unique_id(gpu) } else { Ok(Vec::new()) };
    let nccl =
        nccl::version().and_then(|version| Ok((version, id()?))).map_err(|error| error.detail);
    let may_share = env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value == "1")
        || env::var_os("NCCL_HOSTID").is_some();
    let is_misnamed = nccl.is_err() && nccl::is_misnamed();
    Card { world_rank: world_rank.0, gpu: gpu.uuid, may_share, nccl, is_misnamed }
}

fn ranks_of(cards: &[&Card]) -> RankSet {
    cards.iter().map(|card| Rank(card.world_rank)).collect()
}

fn refuse_mistakes(cards: &[Card], place: Place) -> Result<(), Error> {
    if cards.len() != place.size() as usize {
        return Err(Error::usage(
            "cannot set up NCCL: the ranks have different releases of Paceline",
        ));
    }
    match cards.iter().find(|card| card.is_misnamed).map(|card| (ranks_of(&[card]), &card.nccl)) {
        Some((ranks, Err(cause))) => {
            let detail = format!("cannot set up NCCL: {ranks} says: {cause}");
            Err(Error::new(ErrorKind::Usage, ranks, detail))
        }
        _ => Ok(()),
    }
}

/// Returns this pod's NCCL id, or what stops NCCL. Every rank checks every pod, so all agree.
fn find_id(cards: &[Card], place: Place) -> Result<&[u8], String> {
    let mut ids = Vec::new();
    for pod in cards.chunks(place.per_pod) {
        let mut loaded = Vec::new();
        for (at, card) in pod.iter().enumerate() {
            let says = |cause| format!("{} says: {cause}", ranks_of(&[card]));
            let (version, id) = card.nccl.as_ref().map_err(says)?;
            loaded.push((version, id));
            if version != loaded[0].0 {
                let ranks = ranks_of(&[&pod[0], card]);
                return Err(format!(
                    "{ranks} have NCCL {} and {version}, and need the same",
                    loaded[0].0
                ));
            }
            let shares =
                |other: &&Card| other.gpu == card.gpu && !(other.may_share && card.may_share);
            if let Some(other) = pod[..at].iter().find(shares) {
                return Err(format!(
                    "{} use the same GPU; give each its own, as with torch.cuda.set_device(local_rank)",
                    ranks_of(&[other, card])
                ));
            }
        }
        ids.push(loaded[0].1);
    }
    Ok(ids[place.rank.index() / place.per_pod])
}
