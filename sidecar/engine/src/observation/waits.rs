//! Notices calls that have waited for a long time, well before they time out.
//!
//! Each pod says which of its ranks wait, and for whom. The coordinator puts those reports
//! together. That takes one message for each pod, where asking all peers would take one for each
//! pair.

use std::time::Duration;

use paceline_core::RankSet;
use paceline_protocol::roster::Wait;

use crate::{
    calls::{Clients, Open},
    world::World,
};

/// A rank waits once none of its calls has begun or ended for this long.
const WAITING: Duration = Duration::from_secs(1);
/// A call is overlong after a quarter of its timeout, within these bounds.
const OVERLONG: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));

pub fn survey(clients: &Clients, world: &World) -> Option<Wait> {
    let idle = |open: &Open| {
        let active_at = clients.rank(open.call.local_rank).active_at;
        active_at.map_or(Duration::ZERO, |at| clients.now() - at)
    };
    let mut wait = Wait::default();
    for group in world.groups() {
        let members = &group.members;
        let mut whole_group = false;
        for open in group.calls().filter(|open| idle(open) >= WAITING) {
            let operation = &open.call.operation;
            let caller = members.to_world([open.rank]);
            // A rank that has stopped copying is not waiting. It is what the call waits for.
            if clients.has_stopped(open) {
                wait.awaited.add(&caller);
            } else {
                wait.ranks.add(&caller);
            }
            match open.other_end() {
                Some(other) => wait.awaited.add(&members.to_world([other])),
                None => whole_group = true,
            }
            wait.moving |= group.is_moving();
            if idle(open) >= (open.timeout / 4).clamp(OVERLONG.0, OVERLONG.1) {
                let name = || format!("{operation}{} in {}", open.call.remarks, members.name());
                wait.overlong.get_or_insert_with(name);
            }
        }
        if whole_group {
            wait.awaited.add(&members.world_ranks.iter().copied().collect::<RankSet>());
        }
    }
    (!wait.awaited.is_empty()).then_some(wait)
}
