//! QUIC's settings, for links inside a data centre.

use std::{
    net::SocketAddr,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use paceline_identity::Identity;
use paceline_protocol::roster::PublicKey;
use quinn_proto::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
    congestion::CubicConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rustc_hash::FxHashSet;

use super::socket;

const ALPN: &[u8] = b"paceline";
/// Four of these fill a batch. Only loopback offers more, and gains nothing from it.
const MAX_PAYLOAD_BYTES: u16 = 16_376;
const MIN_PAYLOAD_BYTES: u16 = 1200;
/// Flags, connection id, a packet number of two bytes, and the cipher's tag.
const PACKET_OVERHEAD_BYTES: u16 = 1 + 8 + 2 + 16;
/// quinn closes a connection whose stream has over 1,024 gaps, which a window of this size cannot
/// have even if every second packet is lost.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// A small call of any size goes out at once, also in jumbo frames.
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;

pub struct Settings {
    identity: Identity,
    trusted: Arc<RwLock<FxHashSet<PublicKey>>>,
    server: ServerConfig,
}

impl Settings {
    pub fn new(identity: Identity) -> Self {
        let trusted = Arc::<RwLock<FxHashSet<PublicKey>>>::default();
        let roster = trusted.clone();
        let mut tls =
            identity.server(move |key| roster.read().is_ok_and(|keys| keys.contains(key)));
        tls.alpn_protocols = vec![ALPN.into()];
        let tls = QuicServerConfig::try_from(tls).expect("the identity has QUIC's initial suite");
        let mut server = ServerConfig::with_crypto(Arc::new(tls));
        server.migration(false);
        Self { identity, trusted, server }
    }

    pub fn own_key(&self) -> PublicKey {
        self.identity.public_key()
    }

    pub fn trust(&self, keys: impl Iterator<Item = PublicKey>) {
        *self.trusted.write().unwrap_or_else(PoisonError::into_inner) = keys.collect();
    }

    pub fn endpoint(&self) -> Endpoint {
        let mut config = EndpointConfig::default();
        config.grease_quic_bit(false);
        config.max_udp_payload_size(MAX_PAYLOAD_BYTES).expect("the size is within QUIC's range");
        Endpoint::new(Arc::new(config), Some(Arc::new(self.server.clone())), true, None)
    }

    pub fn client(&self, to: SocketAddr, key: PublicKey) -> ClientConfig {
        let mut tls = self.identity.client(key);
        tls.alpn_protocols = vec![ALPN.into()];
        let tls = QuicClientConfig::try_from(tls).expect("the identity has QUIC's initial suite");
        let mut config = ClientConfig::new(Arc::new(tls));
        config.transport_config(transport(to));
        config
    }

    pub fn server(&self, from: SocketAddr) -> Arc<ServerConfig> {
        let mut config = self.server.clone();
        config.transport_config(transport(from));
        Arc::new(config)
    }
}

fn transport(peer: SocketAddr) -> Arc<TransportConfig> {
    // An overlay network can take less than the interface shows, so the interface only bounds
    // the search, which starts from the size that always works.
    let interface_bytes = socket::route(peer).map_or(1452, |route| route.payload_bytes);
    let mut discovery = MtuDiscoveryConfig::default();
    let largest = interface_bytes.min(MAX_PAYLOAD_BYTES.into()) as u16;
    // A packet that holds whole AES blocks saves the cipher a slow pass over a partial one.
    let partial_block = largest.saturating_sub(PACKET_OVERHEAD_BYTES) % 16;
    discovery.upper_bound((largest - partial_block).max(MIN_PAYLOAD_BYTES));
    let mut congestion = CubicConfig::default();
    congestion.initial_window(INITIAL_WINDOW_BYTES);

    let mut config = TransportConfig::default();
    config
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(congestion))
        .initial_rtt(Duration::from_millis(10))
        // The engine judges silence. Unlike this timer, it discounts its own pauses.
        .max_idle_timeout(None)
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(2u8.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        // Above what the two streams can use, so that tiles never hold up the control channel.
        .send_window(4 * u64::from(STREAM_WINDOW_BYTES))
        .send_fairness(false)
        .datagram_receive_buffer_size(None);
    Arc::new(config)
}
