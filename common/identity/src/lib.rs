//! Keys, and mutual TLS 1.3 that trusts keys instead of certificates (RFC 7250).
//!
//! Every sidecar makes a key when it starts. A client knows the one key that it expects, and a
//! server asks whether a client's key is on its roster. Nothing expires, so nothing is rotated.
//!
//! QUIC links, TCP links and the roster stream all take their TLS settings from here.

#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use paceline_protocol::roster::PublicKey;
use ring::{
    rand::SystemRandom,
    signature::{Ed25519KeyPair, KeyPair},
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring as backend, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};

/// TLS wants a name, though only the key is checked.
pub const SERVER_NAME: &str = "paceline";

/// What comes before an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const KEY_PREFIX: [u8; 12] =
    [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange; the docs say so")]
    let defaults = backend::default_provider();
    CryptoProvider {
        // The fastest standard suite, and the one that QUIC's first packets need anyway.
        cipher_suites: vec![backend::cipher_suite::TLS13_AES_128_GCM_SHA256],
        // A rustls server takes the client's first choice, which is P-384 by default. So a server
        // must support X25519 alone to get it from every client.
        kx_groups: vec![backend::kx_group::X25519],
        ..defaults
    }
}

#[derive(Clone)]
pub struct Identity {
    provider: Arc<CryptoProvider>,
    key: Arc<CertifiedKey>,
    public: PublicKey,
}

impl Identity {
    pub fn generate() -> Result<Self, Error> {
        Self::from_pkcs8(&Self::generate_pkcs8()?)
    }

    /// A new private key, in a form that can be stored.
    pub fn generate_pkcs8() -> Result<Vec<u8>, Error> {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
        Ok(document.map_err(|_| Error::FailedToGetRandomBytes)?.as_ref().into())
    }

    pub fn from_pkcs8(document: &[u8]) -> Result<Self, Error> {
        let pair = Ed25519KeyPair::from_pkcs8(document)
            .map_err(|error| Error::General(error.to_string()))?;
        let signer = backend::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(document))?;
        let info = CertificateDer::from([&KEY_PREFIX, pair.public_key().as_ref()].concat());
        let public = key_in(&info)?;
        let provider = Arc::new(provider());
        Ok(Self { provider, key: Arc::new(CertifiedKey::new(vec![info], signer)), public })
    }

    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    fn verifier(
        &self,
        trusts: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
    ) -> Arc<Verifier> {
        Arc::new(Verifier { provider: self.provider.clone(), trusts: Box::new(trusts) })
    }

    pub fn client(&self, server: PublicKey) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has a TLS 1.3 suite")
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(move |key| *key == server))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.key.clone(),
            )));
        config.resumption = Resumption::disabled();
        config
    }

    pub fn server(
        &self,
        trusts: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
    ) -> ServerConfig {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect("the provider has a TLS 1.3 suite")
            .with_client_cert_verifier(self.verifier(trusts))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key.clone())));
        // A resumed session would skip the check of the key.
        config.send_tls13_tickets = 0;
        config
    }
}

/// The key that the other side of a finished handshake proved to hold.
pub fn peer_key(presented: &[CertificateDer<'_>]) -> Option<PublicKey> {
    key_in(presented.first()?).ok()
}

fn key_in(info: &CertificateDer<'_>) -> Result<PublicKey, Error> {
    let key = info.strip_prefix(&KEY_PREFIX).and_then(|key| key.try_into().ok());
    key.map(PublicKey).ok_or(CertificateError::BadEncoding.into())
}

struct Verifier {
    provider: Arc<CryptoProvider>,
    trusts: Box<dyn Fn(&PublicKey) -> bool + Send + Sync>,
}

impl Verifier {
    fn check(&self, info: &CertificateDer<'_>) -> Result<(), Error> {
        (self.trusts)(&key_in(info)?).then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verifier").finish_non_exhaustive()
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            info: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &info.as_ref().into(),
                signature,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        info: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(info).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        info: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(info).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
