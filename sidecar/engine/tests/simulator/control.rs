//! Runs the coordinator, and connects the roster streams.

use std::time::{Duration, Instant};

use paceline_coordinator::{Announcer, Membership};
use paceline_engine::Engine;
use paceline_protocol::{Epoch, roster::Announcement};

use crate::{
    cluster::{Cluster, Happening},
    coordinator::{Control, Message, Stream},
    network::{COORDINATOR, Channel, Host, delay},
};

const RECONNECT: Duration = Duration::from_millis(500);
/// As TCP's keep-alive finds it.
const STREAM_TIMEOUT: Duration = Duration::from_secs(10);
/// Changes that come together are decided together.
const ROUND: Duration = Duration::from_millis(10);

impl Cluster {
    /// Tells the coordinator something, if it runs.
    pub fn change(&mut self, change: impl FnOnce(&mut Membership)) {
        if let Some(membership) = &mut self.control.membership {
            change(membership);
        }
        self.plan_round(self.now + ROUND);
    }

    fn plan_round(&mut self, at: Instant) {
        let at = at.max(self.control.paused_until.unwrap_or(at));
        if self.control.next_round.is_none_or(|planned| at < planned) {
            self.control.next_round = Some(at);
            self.network.push(at, None, Happening::Control(Message::Decide));
        }
    }

    pub fn stop_operator(&mut self) {
        self.control.membership = None;
        self.control.dies_storing = false;
        (0..self.pods.len()).for_each(|host| self.hang_up(host));
    }

    pub fn start_operator(&mut self) {
        let Control { shape, membership, stored, dies_storing, .. } = &mut self.control;
        *dies_storing = false;
        membership.get_or_insert_with(|| match stored {
            Some(roster) => Membership::restore(*shape, roster.clone(), self.now),
            None => Membership::new(*shape, Epoch(0)),
        });
    }

    pub fn hang_up(&mut self, host: Host) {
        let pod = &mut self.pods[host];
        if std::mem::take(&mut pod.stream.is_open) {
            let key = pod.member.key;
            pod.stream.number += 1;
            self.change(|membership| membership.disconnect(key));
            self.act(host, Engine::lose_coordinator);
        }
    }

    pub fn control(&mut self, message: Message) {
        let now = self.now;
        match message {
            Message::Up(host, number, _) | Message::Down(host, number, _)
                if number != self.pods[host].stream.number => {}
            Message::Up(host, _, report) => {
                let key = self.pods[host].member.key;
                self.change(|membership| membership.report(key, *report, now));
            }
            Message::Down(host, _, line) => self.hear(host, line.announcement()),
            Message::Connect => {
                (0..self.pods.len()).for_each(|host| self.tend_stream(host));
                self.network.push(now + RECONNECT, None, Happening::Control(Message::Connect));
            }
            Message::Decide if self.control.next_round.is_some_and(|at| at <= now) => self.decide(),
            Message::Decide => {}
        }
    }

    fn hear(&mut self, host: Host, announcement: &Announcement) {
        let stream = &mut self.pods[host].stream;
        let roster = match announcement {
            Announcement::Roster(roster) => roster.clone(),
            Announcement::RosterChange(change) => {
                assert_eq!(stream.roster_epoch, Some(change.base), "a change to another roster");
                self.control.rosters[&change.next.epoch].clone()
            }
            Announcement::Progress(progress) => {
                return self.act(host, |engine| engine.set_progress(progress.clone()));
            }
            other => unreachable!("{other:?}"),
        };
        stream.roster_epoch = Some(roster.epoch);
        self.set_roster(host, roster);
    }

    fn tend_stream(&mut self, host: Host) {
        let now = self.now;
        let pod = &mut self.pods[host];
        let blocked = pod.is_dead
            || !self.network.is_open(host, COORDINATOR)
            || !self.network.is_open(COORDINATOR, host);
        let stream = &mut pod.stream;
        stream.blocked_since = blocked.then_some(stream.blocked_since.unwrap_or(now));
        if stream.blocked_since.is_some_and(|since| now - since >= STREAM_TIMEOUT) {
            self.hang_up(host);
        } else if !(stream.is_open || blocked || pod.is_paused) && self.control.membership.is_some()
        {
            stream.is_open = true;
            stream.announcer = Some(Announcer::new(pod.member.key, true, stream.roster_epoch));
            let member = pod.member.clone();
            let report = stream.report.clone();
            self.change(|membership| {
                membership.register(member, now).expect("names and keys are unique")
            });
            self.report(host, report);
        }
    }

    fn decide(&mut self) {
        let now = self.now;
        let control = &mut self.control;
        control.next_round = None;
        let Some(mut membership) = control.membership.take() else { return };
        while let Some(roster) = membership.decide(now) {
            let last = control.stored.replace(roster.clone()).map_or(0, |last| last.epoch.0);
            assert_eq!(roster.epoch.0, last + 1, "two rosters have one epoch");
            control.keep(&roster);
            if control.dies_storing {
                return self.stop_operator();
            }
            membership.commit(roster, now);
        }
        control.stored = membership.take_milestone_to_store().or(control.stored.take());
        let view = membership.view(now);
        let deadline = membership.next_deadline(now);
        control.paused_until = Some(now + membership.round_pause());
        control.membership = Some(membership);
        control.summary = view.summary.clone();
        if let Some(at) = deadline {
            self.plan_round(at);
        }
        for host in 0..self.pods.len() {
            let Stream { is_open: true, number, announcer: Some(announcer), sent, lag, .. } =
                &mut self.pods[host].stream
            else {
                continue;
            };
            for line in announcer.catch_up(&view) {
                sent.count(&line);
                let at = now + *lag + delay(&mut self.rng);
                let message = Happening::Control(Message::Down(host, *number, line));
                self.network.push(at, Some(Channel::Link(COORDINATOR, host, None)), message);
            }
        }
    }
}
