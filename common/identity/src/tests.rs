//! Whole handshakes, with the bytes passed in memory.

use rustls::{
    ClientConnection, CommonState, Connection, HandshakeKind, NamedGroup, ServerConnection, quic,
};

use super::*;

/// An identity with the key exchanges of Paceline 0.1.0, whose jobs outlive an operator's upgrade.
fn released_identity() -> Identity {
    use backend::kx_group::{SECP256R1, SECP384R1, X25519};
    let provider = CryptoProvider { kx_groups: vec![SECP384R1, X25519, SECP256R1], ..provider() };
    Identity { provider: provider.into(), ..Identity::generate().unwrap() }
}

fn configs(client: &Identity, server: &Identity) -> (Arc<ClientConfig>, Arc<ServerConfig>) {
    let client_key = client.public_key();
    (client.client(server.public_key()).into(), server.server(move |key| *key == client_key).into())
}

fn assert_uses_x25519(side: &CommonState, peer: &Identity) {
    assert!(!side.is_handshaking());
    assert_eq!(side.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519);
    assert_eq!(peer_key(side.peer_certificates().unwrap()), Some(peer.public_key()));
}

/// Returns the client's and the server's side of a TLS connection as it is used over TCP.
fn handshake(client: &Identity, server: &Identity) -> (Connection, Connection) {
    let (client, server) = configs(client, server);
    let name = SERVER_NAME.try_into().unwrap();
    let mut client = Connection::from(ClientConnection::new(client, name).unwrap());
    let mut server = Connection::from(ServerConnection::new(server).unwrap());
    let transfer = |from: &mut Connection, to: &mut Connection| {
        while from.wants_write() {
            let mut bytes = Vec::new();
            from.write_tls(&mut bytes).unwrap();
            assert_eq!(to.read_tls(&mut &bytes[..]).unwrap(), bytes.len());
            to.process_new_packets().unwrap();
        }
    };
    while client.wants_write() {
        transfer(&mut client, &mut server);
        transfer(&mut server, &mut client);
    }
    (client, server)
}

#[test]
fn tls_over_tcp_uses_x25519_without_a_retry() {
    let client = Identity::generate().unwrap();
    let server = Identity::generate().unwrap();
    let (client_side, server_side) = handshake(&client, &server);
    assert_uses_x25519(&client_side, &server);
    assert_uses_x25519(&server_side, &client);
    assert_eq!(client_side.handshake_kind(), Some(HandshakeKind::Full));
}

#[test]
fn quic_uses_x25519() {
    let client = Identity::generate().unwrap();
    let server = Identity::generate().unwrap();
    let (client_config, server_config) = configs(&client, &server);
    let name = SERVER_NAME.try_into().unwrap();
    let mut client_side = quic::Connection::from(
        quic::ClientConnection::new(client_config, quic::Version::V1, name, vec![0]).unwrap(),
    );
    let mut server_side = quic::Connection::from(
        quic::ServerConnection::new(server_config, quic::Version::V1, vec![0]).unwrap(),
    );
    let transfer = |from: &mut quic::Connection, to: &mut quic::Connection, space| {
        let mut bytes = Vec::new();
        from.write_hs(&mut bytes);
        to.read_hs_in_space(&bytes, space).unwrap();
    };
    transfer(&mut client_side, &mut server_side, quic::Space::Initial);
    transfer(&mut server_side, &mut client_side, quic::Space::Initial);
    transfer(&mut server_side, &mut client_side, quic::Space::Handshake);
    // The client first only takes its new keys.
    for _ in 0..2 {
        transfer(&mut client_side, &mut server_side, quic::Space::Handshake);
    }
    assert_uses_x25519(&client_side, &server);
    assert_uses_x25519(&server_side, &client);
}

#[test]
fn a_released_sidecar_reaches_an_upgraded_coordinator_after_one_retry() {
    let sidecar = released_identity();
    let coordinator = Identity::generate().unwrap();
    let (client_side, server_side) = handshake(&sidecar, &coordinator);
    assert_uses_x25519(&client_side, &coordinator);
    assert_uses_x25519(&server_side, &sidecar);
    assert_eq!(client_side.handshake_kind(), Some(HandshakeKind::FullWithHelloRetryRequest));
}

#[test]
fn a_new_sidecar_reaches_a_released_coordinator() {
    let sidecar = Identity::generate().unwrap();
    let coordinator = released_identity();
    let (client_side, server_side) = handshake(&sidecar, &coordinator);
    assert_uses_x25519(&client_side, &coordinator);
    assert_uses_x25519(&server_side, &sidecar);
}
