//! Advances the simulation, one happening at a time.

use std::time::{Duration, Instant};

use paceline_protocol::{Fault, Reply, peer::Decoder};

use crate::{
    cluster::{Cluster, Happening, Ticket, pair},
    coordinator::Message,
};

/// More than any scenario needs at one instant, so that a livelock fails instead of hanging.
const STEPS_AN_INSTANT: u64 = 2_000_000;

impl Cluster {
    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.step(end) {}
    }

    /// Runs the job until this call has finished. An array's bytes are always in the reply.
    pub fn wait(&mut self, ticket: Ticket) -> Result<Reply, Fault> {
        let end = self.now + Duration::from_secs(1000);
        loop {
            if let Some((_, result)) = self.results.remove(&ticket) {
                return result;
            }
            assert!(self.step(end), "the job makes no progress");
        }
    }

    /// Returns false, with the clock at `end`, if nothing happens before then.
    pub fn step(&mut self, end: Instant) -> bool {
        let pods = &self.pods;
        let frozen = &self.frozen;
        let ranks_per_pod = self.ranks_per_pod;
        let connections = &self.connections;
        let takes = |happening: &Happening| match happening {
            Happening::Frame { from, to, connection, .. } => {
                let is_lost = pods[*to].is_dead || *connection != connections[&pair(*from, *to)];
                is_lost || (!pods[*to].is_paused && pods[*to].trusts(&pods[*from].member))
            }
            Happening::Notice(rank, _) => {
                !frozen.contains(rank) && !pods[rank / ranks_per_pod].is_paused
            }
            Happening::Act(host, _) | Happening::Control(Message::Down(host, ..)) => {
                !pods[*host].is_paused
            }
            Happening::Compute(..) | Happening::Tick(_) | Happening::Control(_) => true,
        };
        let Some((at, happening)) = self.network.pop(end, takes) else {
            self.now = self.now.max(end);
            return false;
        };
        self.steps_this_instant = if at > self.now { 0 } else { self.steps_this_instant + 1 };
        assert!(self.steps_this_instant < STEPS_AN_INSTANT, "time stands still");
        self.now = self.now.max(at);
        match happening {
            Happening::Frame { from, to, connection, .. }
                if connection != self.connections[&pair(from, to)] => {}
            Happening::Frame { from, to, bytes: Some(bytes), .. } => {
                let frame =
                    Decoder::default().next(&mut &bytes[..]).ok().flatten().expect("a whole frame");
                self.inject(from, to, frame);
            }
            Happening::Frame { from, to, bytes: None, .. } => {
                let index = self.pods[from].member.index;
                self.act(to, |engine| engine.lose_pod(index, "its connection ended"));
            }
            Happening::Act(host, action) => self.act(host, action),
            Happening::Compute(host, task) => {
                task();
                self.act(host, |_| ());
            }
            Happening::Notice(_, event) => self.notice(*event),
            Happening::Tick(host) if self.pods[host].next_tick == Some(at) => {
                self.pods[host].next_tick = None;
                self.act(host, |_| ());
            }
            Happening::Tick(_) => {}
            Happening::Control(message) => self.control(message),
        }
        true
    }
}
