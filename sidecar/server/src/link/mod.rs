//! Links to the other pods. They carry frames, and report when a connection breaks.
//!
//! A *lane* is a socket with a connection to each peer. One connection cannot use more than a core,
//! so chunks are spread over the lanes that both pods have. The first lane is driven by the
//! event loop and also carries all other frames. Each further lane has a thread, which also
//! reduces the chunks that it carries.

mod dials;
mod lane;
mod outbox;
mod peers;
mod quic;
mod tcp;
#[cfg(test)]
mod tests;

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use paceline_core::PodIndex;
use paceline_engine::Task;
use paceline_identity::Identity;
use paceline_io::Spin;
use paceline_protocol::{
    insight::LinkState,
    peer::{Body, Frame, Transport, chunk_lane},
    roster::Roster,
    session::Side,
};
use rustix::event::{PollFd, PollFlags};

pub use self::quic::fragments;
use self::{lane::Lane, peers::Peers};
pub use self::{lane::LinkEvent, quic::route};
use crate::queue::{self, Receiver, Sender};

/// Frames that a lane's thread may be ahead of the event loop before it stops reading its socket.
const LANE_BACKLOG: usize = 256;
const BACKLOG_PAUSE: Duration = Duration::from_micros(500);

#[derive(Debug, Clone, Copy)]
pub struct LinkConfig {
    pub transport: Transport,
    pub lanes: usize,
    /// For each UDP socket. The kernel grants no more than `net.core.rmem_max`.
    pub socket_buffer_bytes: usize,
    /// An attempt to connect is given up after this, and made again if there is something to send.
    pub handshake_time: Duration,
}

impl LinkConfig {
    fn bind(self, address: IpAddr, lane: usize, identity: &Identity) -> io::Result<Box<dyn Lane>> {
        let (buffer_bytes, time) = (self.socket_buffer_bytes, self.handshake_time);
        let tcp =
            |plain| tcp::TcpLane::bind(address, identity, Peers::new(lane, identity, time), plain);
        Ok(match self.transport {
            Transport::Quic => {
                let peers = Peers::new(lane, identity, time);
                Box::new(quic::QuicLane::bind(address, identity, peers, buffer_bytes)?)
            }
            Transport::Tcp => Box::new(tcp(false)?),
            Transport::TcpPlain => Box::new(tcp(true)?),
        })
    }
}

#[expect(clippy::large_enum_variant, reason = "most orders are frames")]
enum Order {
    Roster(Arc<Roster>),
    Send(PodIndex, Frame),
    Retire(PodIndex),
    Compute(Box<Task>),
    Close(Instant),
}

pub struct Links {
    first: Box<dyn Lane>,
    others: Vec<(Sender<Order>, JoinHandle<()>)>,
    arrivals: Receiver<LinkEvent>,
    ports: Vec<u16>,
    roster: Option<Arc<Roster>>,
}

impl Links {
    pub fn bind(address: IpAddr, config: LinkConfig, identity: &Identity) -> io::Result<Self> {
        let first = config.bind(address, 0, identity)?;
        let (arrival_sender, arrivals) = queue::queue()?;
        let mut ports = vec![first.port()];
        let mut others = Vec::new();
        for index in 1..config.lanes {
            let lane = config.bind(address, index, identity)?;
            let (sender, orders) = queue::queue()?;
            ports.push(lane.port());
            let arrivals = arrival_sender.clone();
            let thread = thread::Builder::new().name(format!("lane-{index}"));
            others.push((sender, thread.spawn(move || drive(lane, &orders, &arrivals))?));
        }
        Ok(Self { first, others, arrivals, ports, roster: None })
    }

    pub fn ports(&self) -> Vec<u16> {
        self.ports.clone()
    }

    pub fn set_roster(&mut self, roster: &Arc<Roster>) {
        self.first.set_roster(roster);
        self.others.iter().for_each(|(orders, _)| orders.send(Order::Roster(roster.clone())));
        self.roster = Some(roster.clone());
    }

    pub fn send(&mut self, to: PodIndex, frame: Frame) {
        if frame.body == Body::Idle {
            self.others.iter().for_each(|(orders, _)| orders.send(Order::Retire(to)));
            return self.first.retire(to);
        }
        let theirs = self
            .roster
            .as_ref()
            .and_then(|roster| roster.member(to))
            .map_or(1, |pod| pod.ports.len());
        match frame.lane(theirs.clamp(1, self.ports.len())) {
            None | Some(0) => self.first.send(to, frame),
            Some(lane) => self.others[lane - 1].0.send(Order::Send(to, frame)),
        }
    }

    /// Runs a task on the lane of the chunk with this number. If that is another thread's,
    /// [`LinkEvent::Computed`] follows.
    pub fn compute(&mut self, number: u64, task: Box<Task>) {
        match chunk_lane(number, self.ports.len()) {
            0 => task.run(),
            lane => self.others[lane - 1].0.send(Order::Compute(task)),
        }
    }

    /// Reads what has arrived. Returns true if anything had.
    pub fn receive(&mut self, now: Instant) -> bool {
        self.first.receive(now)
    }

    pub fn next_event(&mut self) -> Option<LinkEvent> {
        // A lane may still report on an old pod, whose index now belongs to its replacement.
        let key_of = |pod| Some(self.roster.as_ref()?.member(pod)?.key);
        let is_stale = |event: &LinkEvent| matches!(event, LinkEvent::Broken { pod, key, .. } if key_of(*pod) != Some(*key));
        std::iter::from_fn(|| self.first.next_event().or_else(|| self.arrivals.take()))
            .find(|event| !is_stale(event))
    }

    /// Sends what is due. Returns true if anything was.
    pub fn transmit(&mut self, now: Instant) -> bool {
        self.first.transmit(now)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.first.next_timer()
    }

    /// Describes the first lane's connections, with counts from each connection's start.
    pub fn states(&mut self) -> Vec<LinkState> {
        self.first.states()
    }

    pub fn udp(&self) -> Option<(bool, usize, usize)> {
        self.first.udp()
    }

    /// What to wait on. Call [`woke`](Self::woke) afterwards.
    pub fn descriptors(&self) -> [PollFd<'_>; 2] {
        [self.first.descriptor(), PollFd::new(&self.arrivals, PollFlags::IN)]
    }

    pub fn woke(&self) {
        if !self.others.is_empty() {
            self.arrivals.silence();
        }
    }

    /// Returns once the peers have all that was sent, or at the deadline.
    pub fn close(self, deadline: Instant) {
        // Peers must hear on the first lane that this pod has left, before another lane hangs up.
        close(self.first, deadline);
        self.others.iter().for_each(|(orders, _)| orders.send(Order::Close(deadline)));
        for (_, thread) in self.others {
            // A lane that panicked has said so already.
            let _ = thread.join();
        }
    }
}

/// Waits until every peer has what was sent to it, or until the deadline, and hangs up.
fn close(mut lane: Box<dyn Lane>, deadline: Instant) {
    while Instant::now() < deadline && !lane.finish() {
        let busy = lane.receive(Instant::now()) | lane.transmit(Instant::now());
        while lane.next_event().is_some() {}
        if !busy {
            let timer = lane.next_timer().map_or(deadline, |at| at.min(deadline));
            queue::wait(&mut [lane.descriptor()], Some(timer));
        }
    }
    lane.hang_up_all();
}

fn drive(mut lane: Box<dyn Lane>, orders: &Receiver<Order>, arrivals: &Sender<LinkEvent>) {
    let mut last_busy = Instant::now();
    let mut spin = Spin::new(Side::Sidecar, last_busy);
    loop {
        // The socket has a turn after each task, so that results go out while the next is computed.
        let mut has_computed = false;
        while !has_computed && let Some(order) = orders.take() {
            match order {
                Order::Roster(roster) => lane.set_roster(&roster),
                Order::Send(to, frame) => lane.send(to, frame),
                Order::Retire(to) => lane.retire(to),
                Order::Compute(task) => {
                    task.run();
                    arrivals.send(LinkEvent::Computed);
                    has_computed = true;
                }
                Order::Close(deadline) => return close(lane, deadline),
            }
        }
        let is_ahead = arrivals.queued() >= LANE_BACKLOG;
        let received = !is_ahead && lane.receive(Instant::now());
        let sent = lane.transmit(Instant::now());
        while let Some(event) = lane.next_event() {
            arrivals.send(event);
        }
        if is_ahead {
            thread::sleep(BACKLOG_PAUSE);
        } else if has_computed || received || sent {
            last_busy = Instant::now();
        } else if !spin.is_over(last_busy, 1, Instant::now()) {
            spin.yield_core();
        } else {
            queue::wait(
                &mut [lane.descriptor(), PollFd::new(orders, PollFlags::IN)],
                lane.next_timer(),
            );
            orders.silence();
        }
    }
}
