//! Notices calls that wait for long, well before they time out.
//!
//! Each pod says which of its ranks wait, and for whom. The coordinator puts that together, which
//! costs a message for each pod where asking all peers would cost one for each pair.

use std::time::Duration;

use paceline_core::RankSet;
use paceline_protocol::{Operation, roster::Wait};

use crate::{call::Open, context::Context, world::World};

/// A rank waits once none of its calls has begun or ended for this long.
const WAITING: Duration = Duration::from_secs(1);
/// A call is overlong after a quarter of its timeout, within these bounds.
const OVERLONG: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(30));

pub fn survey(cx: &Context, world: &World) -> Option<Wait> {
    let idle = |open: &Open| {
        let active_at = cx.ranks[open.call.local_rank.index()].active_at;
        active_at.map_or(Duration::ZERO, |at| cx.now - at)
    };
    let mut wait = Wait::default();
    for group in world.groups.values() {
        let (members, mut whole_group) = (&group.members, false);
        for open in group.calls().filter(|open| idle(open) >= WAITING) {
            let (operation, caller) = (&open.call.operation, members.to_world([open.rank]));
            // A rank that owes copies holds the call up itself.
            if cx.has_stopped(open) { &mut wait.awaited } else { &mut wait.ranks }.add(&caller);
            match *operation {
                Operation::Send { dst: other, .. } | Operation::Recv { src: Some(other), .. } => {
                    wait.awaited.add(&members.to_world([other]));
                }
                _ => whole_group = true,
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
