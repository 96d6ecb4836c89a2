//! The thread that owns the engine. Each turn it takes commands, requests and frames, lets the
//! engine work, and carries out its events.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use paceline_engine::{CallId, ClientId, Engine, Event};
use paceline_io::{CpuQuota, Spin, newly_starved};
use paceline_protocol::{
    Fault, Reply,
    insight::{PodTrace, Setup},
    launch::{Direction, Ending, Exit, News},
    limits::LINGER,
    roster::{Report, Roster},
    session::{Notice, Side},
};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    Config,
    command::{Command, Snapshot, new_client},
    insight::{RecentLinks, RecentStarvation},
    link::{LinkEvent, Links},
    queue::{self, Receiver, Sender},
    session::{Ended, Session},
};

/// How long a busy event loop goes without looking at its sockets for a hang-up.
const SOCKET_CHECK: Duration = Duration::from_millis(2);
/// During a call, the event loop polls so many times as long. The other pods are rarely further
/// behind, and its ranks are likely to be waiting, so the core is free.
const CALL_SPINS: u32 = 10;
const SECOND: Duration = Duration::from_secs(1);
/// For so long after a call, the next one is likely to follow. Later, whatever wakes the event loop
/// is probably a heartbeat, and it goes back to sleep at once.
const RECENT_CALL: Duration = Duration::from_millis(5);

pub struct EventLoop {
    engine: Engine,
    links: Links,
    commands: Receiver<Command>,
    sessions: FxHashMap<ClientId, Session>,
    replies: FxHashMap<CallId, oneshot::Sender<Result<Reply, Fault>>>,
    report: watch::Sender<Report>,
    launcher: Option<mpsc::UnboundedSender<Direction>>,
    stopping: bool,
    /// When a call was last open, or a session last made a request.
    last_call: Instant,
    roster: Option<Arc<Roster>>,
    /// This pod's, on the last roster that it was on.
    name: String,
    recent_links: RecentLinks,
    recent_starvation: RecentStarvation,
    second_ends: Instant,
    /// Epochs that this pod was in, and those that had a failure report.
    epochs: (u64, u64),
}

impl EventLoop {
    /// Returns the way in, and a receiver that completes when the thread ends.
    pub fn spawn(
        config: &Config,
        links: Links,
        report: watch::Sender<Report>,
    ) -> io::Result<(Sender<Command>, oneshot::Receiver<()>)> {
        let Config { ranks_per_pod, timeout, peer_timeout, max_saved_bytes, records, .. } = *config;
        let mut engine = Engine::new(
            paceline_engine::Config {
                ranks_per_pod,
                timeout,
                peer_timeout,
                max_saved_bytes,
                records,
            },
            Instant::now(),
        );
        config.memory_limit.into_iter().for_each(|bytes| engine.limit_memory(bytes));
        let (sender, commands) = queue::queue()?;
        let (done, ended) = oneshot::channel();
        let event_loop = Self {
            engine,
            links,
            commands,
            sessions: FxHashMap::default(),
            replies: FxHashMap::default(),
            report,
            launcher: None,
            stopping: false,
            last_call: Instant::now(),
            roster: None,
            name: String::new(),
            recent_links: RecentLinks::default(),
            recent_starvation: RecentStarvation::new(ranks_per_pod),
            second_ends: Instant::now() + SECOND,
            epochs: (0, 0),
        };
        thread::Builder::new().name("event-loop".into()).spawn(move || {
            event_loop.run();
            let _ = done.send(());
        })?;
        Ok((sender, ended))
    }

    fn run(mut self) {
        let (mut last_busy, mut last_check) = (Instant::now(), Instant::now());
        let mut spin = Spin::new(Side::Sidecar, last_busy);
        while !self.stopping {
            let now = Instant::now();
            if self.turn(now) {
                last_busy = Instant::now();
                if now - last_check > SOCKET_CHECK {
                    last_check = now;
                    self.poll(now);
                }
            } else if !spin.is_over(last_busy, self.spins(now), now) {
                spin.yield_core();
            } else {
                self.sleep();
            }
        }
        self.engine.detach_launcher(&Ending::Other(
            "was still running when its sidecar was stopped".into(),
        ));
        self.dispatch();
        self.links.close(Instant::now() + LINGER);
    }

    /// How many times the usual spin to poll for, once there is nothing to do.
    fn spins(&self, now: Instant) -> u32 {
        if self.engine.has_calls() {
            CALL_SPINS
        } else {
            (now < self.last_call + RECENT_CALL).into()
        }
    }

    /// Returns true if anything happened.
    fn turn(&mut self, now: Instant) -> bool {
        self.engine.tick(now);
        if now >= self.second_ends {
            self.end_second(now);
        }
        let mut busy = self.serve_sessions();
        if busy || self.engine.has_calls() {
            self.last_call = now;
        }
        while let Some(command) = self.commands.take() {
            self.obey(command);
            busy = true;
        }
        // A call that has just come gets its frames out before the socket is read.
        if self.dispatch() {
            self.links.transmit(now);
            busy = true;
        }
        busy |= self.links.receive(now);
        while let Some(event) = self.links.next_event() {
            match event {
                LinkEvent::Frame(from, frame) => self.engine.receive(from, frame),
                LinkEvent::Opened(pod, round_trip) => self.engine.set_round_trip(pod, round_trip),
                LinkEvent::Computed => {}
                LinkEvent::Broken { pod, cause, .. } => self.engine.lose_pod(pod, &cause),
            }
            busy = true;
        }
        // The second round sends the results of the tasks that the first has run on this thread.
        for _ in 0..2 {
            busy |= self.engine.work();
            busy |= self.dispatch();
        }
        busy | self.links.transmit(if busy { Instant::now() } else { now })
    }

    /// After a pause each turn ends one of the seconds that were missed, as in the engine's recorder.
    fn end_second(&mut self, now: Instant) {
        self.second_ends += SECOND;
        for session in self.sessions.values() {
            self.recent_starvation.add(session.rank, session.take_starved());
        }
        self.recent_starvation.end_second(newly_starved(now));
        if now < self.second_ends {
            let links = self.links.states();
            for link in &links {
                let round_trip = Duration::try_from_secs_f64(link.rtt_seconds).unwrap_or_default();
                self.engine.set_round_trip(link.to, round_trip);
            }
            self.recent_links.end_period(&links);
        }
    }

    fn serve_sessions(&mut self) -> bool {
        let mut busy = false;
        self.sessions.retain(|id, session| match session.serve(&mut self.engine) {
            Ok(served) => {
                busy |= served;
                true
            }
            Err(Ended(malformed)) => {
                malformed
                    .iter()
                    .for_each(|what| tracing::warn!("closed a session that sent {what}"));
                self.engine.close_client(*id);
                busy = true;
                false
            }
        });
        busy
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Roster(roster, pod) => {
                // Frames that the old epoch still owes go to the old roster's peers.
                self.dispatch();
                // A pod that is left out keeps no link, since its peers drop theirs.
                let peers = pod.map_or_else(
                    || Roster { members: Vec::new(), ..*roster }.into(),
                    |_| roster.clone(),
                );
                self.links.set_roster(&peers);
                if let Some(member) = pod.and_then(|pod| roster.member(pod)) {
                    let is_new = self.roster.as_ref().is_none_or(|old| old.epoch < roster.epoch);
                    (self.name, self.epochs.0) =
                        (member.name.clone(), self.epochs.0 + u64::from(is_new));
                }
                self.roster = Some(roster.clone());
                self.engine.set_roster(roster, pod);
            }
            Command::Progress(progress) => self.engine.set_progress(progress),
            Command::Over(closing) => self.engine.close(closing),
            Command::CoordinatorLost => self.engine.lose_coordinator(),
            Command::Call(call, reply) => {
                self.replies.insert(call.id, reply);
                self.engine.submit(*call);
            }
            Command::HangUp(client) => self.engine.close_client(client),
            Command::Refuse(rank, group) => self.engine.refuse(rank, None, group),
            Command::Close(rank, group) => self.engine.close_group(rank, None, group),
            Command::GiveUp(rank, what) => self.engine.give_up(rank, what),
            Command::Session(rank, socket, library, connection) => {
                let id = new_client();
                self.sessions.insert(id, Session::new(id, rank, socket, library, connection));
            }
            Command::Attach(launcher) => {
                self.launcher = Some(launcher);
                self.engine.attach_launcher();
            }
            Command::News(News::Exit(exit)) => self.end_rank(exit),
            Command::News(News::Drain) => self.engine.drain(),
            Command::News(News::Prepared) => self.engine.set_prepared(),
            Command::Detach => {
                self.engine.detach_launcher(&Ending::Other("ended with its launcher".into()))
            }
            Command::Probe(answer) => drop(answer.send(())),
            Command::Inspect(answer) => drop(answer.send(self.snapshot())),
            Command::Trace(most, answer) => {
                let now_us = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
                let _ = answer.send(PodTrace {
                    name: self.name.clone(),
                    calls: self.engine.trace(now_us, most),
                });
            }
            Command::Stop => self.stopping = true,
        }
    }

    fn snapshot(&mut self) -> Snapshot {
        let mut state = self.engine.state();
        state.setup = Setup { udp: self.links.udp(), throttled: CpuQuota::throttled() };
        state.links = self.recent_links.recent(state.pod.unwrap_or_default(), self.links.states());
        self.recent_starvation.describe(&mut state);
        Snapshot {
            state,
            roster: self.roster.clone(),
            totals: self.engine.totals().into(),
            epochs: self.epochs,
        }
    }

    fn end_rank(&mut self, Exit { local_rank, ending }: Exit) {
        // What the rank asked for before it ended comes first.
        self.serve_sessions();
        self.engine.end_rank(local_rank, &ending);
        // Forked children can hold its sockets open, and its successor must not wait behind them.
        for (id, _) in
            self.sessions.extract_if(|_, session| session.rank == local_rank && !ending.is_clean())
        {
            self.engine.close_client(id);
        }
    }

    /// Carries out the engine's events. Returns true if there were any.
    fn dispatch(&mut self) -> bool {
        let mut any = false;
        while let Some(event) = self.engine.poll() {
            any = true;
            match event {
                Event::Send(to, frame) => self.links.send(to, frame),
                Event::Compute(number, task) => self.links.compute(number, task),
                Event::Output(id, array) => {
                    self.notify(id, &Notice::Output { call: id.number, array })
                }
                Event::Copy(id, copy) => self.notify(id, &Notice::Copy { call: id.number, copy }),
                Event::Finished(id, result) => match self.replies.remove(&id) {
                    Some(reply) => drop(reply.send(result)),
                    None => self.notify(id, &Notice::Finished { call: id.number, result }),
                },
                Event::Report(report) => {
                    let before = self.report.send_replace(*report.clone());
                    let is_news = before.failure_report.is_none() || before.epoch != report.epoch;
                    if let Some(failure_report) = report.failure_report.filter(|_| is_news) {
                        self.epochs.1 += 1;
                        tracing::info!(verdict = failure_report, "calls have failed");
                    }
                }
                Event::Direct(direction) => {
                    drop(self.launcher.as_ref().map(|to| to.send(direction)))
                }
            }
        }
        self.sessions.values_mut().for_each(Session::flush);
        any
    }

    fn notify(&mut self, call: CallId, notice: &Notice) {
        if let Some(session) = self.sessions.get_mut(&call.client) {
            session.notify(notice);
        }
    }

    fn sleep(&mut self) {
        if self.sessions.values().all(Session::prepare_to_sleep) {
            let tick = self.engine.next_tick();
            self.poll(self.links.next_timer().map_or(tick, |timer| timer.min(tick)));
        }
        self.sessions.values().for_each(Session::woke);
    }

    /// Waits for any descriptor, and reads the sessions' sockets that are ready.
    fn poll(&mut self, deadline: Instant) {
        let mut fds: Vec<_> =
            self.sessions.values().map(|session| PollFd::new(session, PollFlags::IN)).collect();
        fds.push(PollFd::new(&self.commands, PollFlags::IN));
        fds.extend(self.links.descriptors());
        queue::wait(&mut fds, Some(deadline));
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if ready[self.sessions.len()] {
            self.commands.silence();
        }
        self.links.woke();
        for (session, _) in self.sessions.values_mut().zip(ready).filter(|(_, ready)| *ready) {
            session.listen();
        }
    }
}
