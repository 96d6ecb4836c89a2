//! QUIC's settings.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use paceline_identity::Identity;
use paceline_protocol::roster::PublicKey;
use quinn_proto::{
    AckFrequencyConfig, ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig,
    TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};

use super::{
    congestion::{Congestion, LARGEST_WINDOW_BYTES},
    fragments::{MAX_PACKET_BYTES, MIN_DATAGRAM_BYTES},
    numbering::Ids,
    packet_size::SEARCH_STEP_BYTES,
    socket,
};

const ALPN: &[u8] = b"paceline";
/// Four of these fill a batch. Only loopback offers more, and gains nothing from it.
const MAX_DATAGRAM_BYTES: u16 = 16_376;
/// A loss at the end of a call is noticed only after this, and QUIC's default is 25 ms.
const ACK_DELAY: Duration = Duration::from_millis(1);
/// The acknowledgement of a small call rides on the next one, which saves a packet each way.
const UNACKNOWLEDGED_PACKETS: u8 = 9;
/// quinn searches for a packet size only when we have it start over.
const NEVER: Duration = Duration::from_secs(u32::MAX as u64);
/// For notes that have not been sent or read yet. Each takes a few bytes.
const NOTES_BYTES: usize = 4096;
/// For the packets that a dialler repeats while its attempt waits for its turn.
const WAITING_BYTES: u64 = 4096;

pub struct Settings {
    identity: Identity,
    server: ServerConfig,
}

impl Settings {
    pub fn new(
        identity: &Identity,
        trusts: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
    ) -> Self {
        let mut tls = identity.server(trusts);
        tls.alpn_protocols = vec![ALPN.into()];
        let tls = QuicServerConfig::try_from(tls).expect("the identity has QUIC's initial suite");
        let mut server = ServerConfig::with_crypto(Arc::new(tls));
        server.migration(false).incoming_buffer_size(WAITING_BYTES);
        Self { identity: identity.clone(), server }
    }

    pub fn endpoint(&self) -> Endpoint {
        let mut config = EndpointConfig::default();
        config.grease_quic_bit(false).cid_generator(|| Box::new(Ids::default()));
        config.max_udp_payload_size(MAX_PACKET_BYTES).expect("the size is within QUIC's range");
        Endpoint::new(Arc::new(config), Some(Arc::new(self.server.clone())), true, None)
    }

    pub fn client(&self, congestion: &Arc<Congestion>, key: PublicKey) -> ClientConfig {
        let mut tls = self.identity.client(key);
        tls.alpn_protocols = vec![ALPN.into()];
        let tls = QuicClientConfig::try_from(tls).expect("the identity has QUIC's initial suite");
        let mut config = ClientConfig::new(Arc::new(tls));
        config.transport_config(transport(congestion));
        config
    }

    pub fn server(&self, congestion: &Arc<Congestion>) -> Arc<ServerConfig> {
        let mut config = self.server.clone();
        config.transport_config(transport(congestion));
        Arc::new(config)
    }
}

/// What the interface towards a peer takes.
pub fn largest_payload(peer: SocketAddr) -> u16 {
    let interface_bytes =
        socket::route(peer).ok().and_then(|route| route.payload_bytes).unwrap_or(1452);
    interface_bytes.clamp(MIN_DATAGRAM_BYTES.into(), MAX_DATAGRAM_BYTES.into()) as u16
}

/// Says why, if the route to a peer cannot carry QUIC's smallest datagrams.
pub fn why_too_narrow(peer: SocketAddr) -> Option<String> {
    let payload_bytes = socket::route(peer).ok()?.payload_bytes?;
    let [found, needed] =
        [payload_bytes, MIN_DATAGRAM_BYTES.into()].map(|bytes| bytes + header_bytes(peer));
    (found < needed).then(|| {
        format!(
            "the route to it has an MTU of {found}, and QUIC needs {needed}; raise the MTU, or \
             choose the transport tcp"
        )
    })
}

/// Those of IP and UDP.
pub fn header_bytes(peer: SocketAddr) -> u32 {
    if peer.is_ipv4() { 28 } else { 48 }
}

pub fn congestion(peer: SocketAddr) -> Arc<Congestion> {
    Congestion::new(largest_payload(peer))
}

fn transport(congestion: &Arc<Congestion>) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery
        .upper_bound(MAX_PACKET_BYTES)
        .minimum_change(SEARCH_STEP_BYTES)
        .interval(NEVER)
        .black_hole_cooldown(NEVER);
    let mut acks = AckFrequencyConfig::default();
    acks.max_ack_delay(Some(ACK_DELAY)).ack_eliciting_threshold(UNACKNOWLEDGED_PACKETS.into());

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .initial_mtu(congestion.datagram_bytes)
        .congestion_controller_factory(congestion.clone())
        .ack_frequency_config(Some(acks))
        .initial_rtt(Duration::from_millis(10))
        // The engine detects silent peers. Unlike this timer, it ignores time that it spent paused.
        .max_idle_timeout(None)
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(2u8.into())
        .stream_receive_window(LARGEST_WINDOW_BYTES.into())
        // Above what the two streams can use, so that chunks never hold up the control channel.
        .send_window(4 * u64::from(LARGEST_WINDOW_BYTES))
        .send_fairness(false)
        .datagram_receive_buffer_size(Some(NOTES_BYTES))
        .datagram_send_buffer_size(NOTES_BYTES);
    Arc::new(config)
}
