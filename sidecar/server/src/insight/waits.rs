//! Who waits for whom.

use std::collections::BTreeMap;

use paceline_core::{Rank, RankSet};
use paceline_protocol::{
    insight::{Finding, FindingKind, OpenCall, RankState, Waiting},
    roster::Roster,
};

/// The pods do not all answer at the same instant, so a shorter wait may be an illusion.
const WAITING_SECONDS: f64 = 0.1;
/// A shorter wait is normal in any job.
const STUCK_SECONDS: f64 = 2.0;

fn state_of<'a>(ranks: &[&'a RankState], rank: &Rank) -> Option<&'a RankState> {
    ranks.binary_search_by_key(rank, |state| state.rank).ok().map(|at| ranks[at])
}

/// `ranks` are in order. The longest wait comes first.
pub fn find(ranks: &[&RankState]) -> Vec<Waiting> {
    let mut calls = BTreeMap::<_, (&OpenCall, RankSet)>::new();
    for state in ranks {
        for open in
            state.open.iter().filter(|open| open.seconds >= WAITING_SECONDS && !open.has_stopped)
        {
            let key = (open.group, open.seq, open.seq.is_none().then_some(state.rank));
            let (oldest, callers) = calls.entry(key).or_insert((open, RankSet::default()));
            *oldest = if open.seconds > oldest.seconds { open } else { oldest };
            callers.add(&RankSet::of(state.rank));
        }
    }
    let holds_up = |open: &OpenCall, rank: &Rank| {
        let Some(RankState { open: own, made, .. }) = state_of(ranks, rank) else { return true };
        let own = own.iter().find(|own| own.group == open.group);
        let has_made = |seq| made.iter().any(|(group, next)| *group == open.group && *next > seq);
        own.is_some_and(|own| own.has_stopped) || !open.seq.is_some_and(has_made)
    };
    let waiting = |(open, callers): (&OpenCall, RankSet)| {
        let others = open.partners.without(&callers);
        let waiting_for: Vec<_> = others.iter().filter(|rank| holds_up(open, rank)).collect();
        let ranks = callers.iter().collect();
        let call = open.call.clone();
        (!waiting_for.is_empty()).then_some(Waiting {
            ranks,
            waiting_for,
            call,
            seconds: open.seconds,
        })
    };
    let mut waits: Vec<_> = calls.into_values().filter_map(waiting).collect();
    waits.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    waits
}

/// The ranks that others wait for, and that wait for nobody themselves, hold the job up.
pub fn judge(roster: &Roster, waits: &[Waiting], ranks: &[&RankState]) -> Option<Finding> {
    // A rank that keeps making calls is not stuck, whatever receive it has left open.
    let is_idle = |rank: &Rank| {
        let last = state_of(ranks, rank).and_then(|state| state.periods[0].last());
        last.is_some_and(|period| period.calls == 0)
    };
    let is_stuck =
        |wait: &&Waiting| wait.seconds >= STUCK_SECONDS && wait.ranks.iter().all(is_idle);
    let longest = waits.iter().find(is_stuck)?;
    let waiting: RankSet = waits.iter().flat_map(|wait| wait.ranks.iter().copied()).collect();
    let awaited: RankSet =
        waits.iter().filter(is_stuck).flat_map(|wait| wait.waiting_for.iter().copied()).collect();
    let absent = awaited.without(&waiting);
    let Waiting { call, seconds, .. } = longest;
    if absent.is_empty() {
        // The last to begin waiting belongs to the circle too.
        let awaited: RankSet =
            waits.iter().flat_map(|wait| wait.waiting_for.iter().copied()).collect();
        let detail = format!(
            "{awaited} wait for each other, as in {call}; check that they make their calls in the same order. If that call is asynchronous, its rank may only be busy"
        );
        // The two halves of a long message look the same.
        let is_moving = |state: &&RankState| state.open.iter().any(|open| open.is_moving);
        return (!ranks.iter().any(is_moving))
            .then(|| Finding::new(FindingKind::Deadlock, &awaited, detail));
    }
    // Nothing is known of a rank whose sidecar is silent, and that has a finding of its own.
    let absent = absent.iter().filter(|rank| state_of(ranks, rank).is_some());
    let absent = Some(absent.collect::<RankSet>()).filter(|absent| !absent.is_empty())?;
    let detail = format!(
        "{} has kept the job waiting for {seconds:.0} s; check that rank's log, or inspect its stack with py-spy or gdb",
        roster.describe(&absent)
    );
    Some(Finding::new(FindingKind::Absent, &absent, detail))
}
