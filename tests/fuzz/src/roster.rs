//! Lines of the roster stream, in both directions, and the states that pods tell each other through
//! it. Each line goes to whoever can read it, from each pod in turn, and a second passes after it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use paceline_coordinator::{Announcer, Membership, Replacement, Shape};
use paceline_core::{PodIndex, Rank};
use paceline_engine::Engine;
use paceline_protocol::{
    Epoch, GroupId, Operation,
    insight::PodState,
    roster::{Announcement, Member, Message, Registration, Roster, RosterChange},
};
use paceline_sidecar::parsers::diagnose;

use crate::{Target, job};

const PODS: u32 = 3;

pub const TARGET: Target = Target { name: "roster", run, seeds };

fn run(data: &[u8]) -> bool {
    let mut now = Instant::now();
    let ranks_per_pod = job::RANKS_PER_POD;
    let replacement = Replacement::WhileAnySurvives;
    let shape = Shape {
        pods: PODS,
        ranks_per_pod,
        min_pods: 1,
        unit_pods: 1,
        max_restarts: 1,
        replacement,
    };
    let mut membership = Membership::restore(shape, job::roster(PODS), now);
    (0..PODS).for_each(|pod| _ = membership.register(job::member(pod), now));
    let mut engine = job::engine(now);
    let mut states = Vec::new();
    let mut held = job::roster(PODS);
    let mut announcers =
        [false, true].map(|compact| Announcer::new(job::member(0).key, compact, None));
    engine.attach_launcher();
    engine.set_roster(job::roster(PODS), Some(PodIndex(0)));

    for (number, line) in (0..64).zip(data.split(|byte| *byte == b'\n')) {
        let member = job::member(number % PODS);
        if let Ok(message) = serde_json::from_slice(line) {
            match message {
                Message::Report(report) => membership.report(member.key, *report, now),
                Message::Findings { findings, pace } => {
                    membership.note_findings(member.key, findings, pace)
                }
                Message::LastCalls { json } => membership.keep_last_calls(member.key, json),
                Message::Ask { .. } | Message::Answer { .. } => {}
            }
        } else if serde_json::from_slice::<Registration>(line).is_ok() {
            membership.disconnect(member.key);
            let _ =
                membership.register(Member { key: job::member(number + PODS).key, ..member }, now);
        } else if let Ok(announcement) = serde_json::from_slice(line) {
            heed(&mut engine, &mut held, announcement, number);
        } else if let Ok(state) = serde_json::from_slice::<PodState>(line) {
            states.push(state);
        } else if !line.is_empty() {
            return false;
        }

        now += Duration::from_secs(1);
        engine.tick(now);
        while engine.poll().is_some() {}
        if let Some(roster) = membership.decide(now) {
            assert_eq!(roster.check(), Ok(()));
            membership.commit(roster, now);
        }
        let (view, _) = (membership.view(now), membership.next_deadline(now));
        for line in announcers.iter_mut().flat_map(|announcer| announcer.catch_up(&view)) {
            let read = serde_json::from_slice::<Announcement>(line.bytes());
            assert_eq!(read.ok().as_ref(), Some(line.announcement()));
        }
    }
    diagnose(&job::roster(PODS), states);
    !data.is_empty()
}

fn heed(engine: &mut Engine, held: &mut Arc<Roster>, announcement: Announcement, number: u32) {
    match announcement {
        Announcement::RosterChange(change) => {
            if let Ok(roster) = change.apply(Some(held)) {
                return heed(engine, held, Announcement::Roster(roster.into()), number);
            }
        }
        Announcement::Roster(roster)
            if roster.check().is_ok() && roster.ranks_per_pod == job::RANKS_PER_POD =>
        {
            let own = roster.members.iter().find(|member| member.key == job::member(0).key);
            engine.set_roster(roster.clone(), own.map(|member| member.index));
            *held = roster;
        }
        Announcement::Progress(progress) => engine.set_progress(progress),
        Announcement::Over { closing } => engine.close(closing),
        _ => {}
    }
    let operation = if number.is_multiple_of(2) { Operation::Barrier } else { Operation::Regroup };
    engine.submit(job::call(number.into(), Rank(number / 2), GroupId::WORLD, &operation));
}

fn seeds() -> Vec<Vec<u8>> {
    let ready =
        r#"{"type":"report","epoch":1,"standing":{"type":"ready"},"suspects":[2],"warm":true}"#;
    let roster = Announcement::Roster(job::roster(PODS));
    let next = serde_json::json!(roster).to_string().replace(r#""epoch":1"#, r#""epoch":2"#);
    let progress = serde_json::json!({"type": "progress", "epoch": Epoch(2), "waiting_for": [1]});
    let smaller = Roster { epoch: Epoch(2), ..Roster::clone(&job::roster(PODS - 1)) };
    let change = Announcement::RosterChange(RosterChange::between(&job::roster(PODS), &smaller));
    vec![
        format!("{}\n{progress}\n\n", serde_json::json!(change)).into(),
        include_bytes!("../../../common/protocol/fixtures/roster-3-message.jsonl").into(),
        include_bytes!("../../../common/protocol/fixtures/roster-3-announcement.jsonl").into(),
        include_bytes!("../../../common/protocol/fixtures/roster-3-state.jsonl").into(),
        format!("{ready}\n{ready}\n{{\"version\":3,\"token\":\"\",\"ports\":[]}}\n\n\n\n{ready}")
            .into(),
        format!("{next}\n{progress}\n\n\n\n").into(),
    ]
}

/// Half of the time, puts an awkward number in place of one, and returns the new size. Most changes
/// to single bytes leave no JSON.
pub fn change_number(data: &mut [u8], size: usize, most: usize, seed: u32) -> Option<usize> {
    const NUMBERS: [u64; 8] = [0, 1, 2, 5, 6, 1 << 31, u32::MAX as u64, u64::MAX];
    let seed = seed as usize;
    let text = &data[..size];
    let number = NUMBERS.get(seed % (2 * NUMBERS.len()))?.to_string();
    let begins = |at: &usize| b":,[".contains(&text[at - 1]) && text[*at].is_ascii_digit();
    let starts: Vec<_> = (1..size).filter(begins).collect();
    let start = starts[(seed / 16).checked_rem(starts.len())?];
    let digits = text[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let changed = [&text[..start], number.as_bytes(), &text[start + digits..]].concat();
    data[..most].get_mut(..changed.len())?.copy_from_slice(&changed);
    Some(changed.len())
}
