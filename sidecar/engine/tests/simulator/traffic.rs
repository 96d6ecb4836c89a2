//! Counts what each pod sends to other pods, and the connections that it has.

use std::collections::BTreeSet;

use crate::network::Host;

#[derive(Default)]
pub struct Traffic {
    pub frames: usize,
    pub bytes: usize,
    /// The pods that it has a connection to now, and how many it has opened or accepted in all.
    pub peers: BTreeSet<Host>,
    pub connections: usize,
}

impl Traffic {
    /// Returns true if the connection is new.
    pub fn connect(&mut self, peer: Host) -> bool {
        let is_new = self.peers.insert(peer);
        self.connections += usize::from(is_new);
        is_new
    }
}
