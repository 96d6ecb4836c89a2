//! The operator's keys. The chart makes an empty Secret, and the first replica to start fills it.
//!
//! Running pods recognise the coordinator by its public key, so the key never changes.

use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{Api, api::PostParams};
use paceline_identity::Identity;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

/// The Secret's entries. The number in each name is the version of its format. The coordinator's
/// key is PKCS #8, and the webhook's key and certificate are PEM.
const ENTRIES: [&str; 3] = ["coordinator-1.key", "webhook-1.key", "webhook-1.crt"];

pub struct Keys {
    pub coordinator: Identity,
    pub webhook: Arc<rustls::ServerConfig>,
    pub certificate: Vec<u8>,
}

pub async fn load(api: &Api<Secret>, name: &str, host_name: &str) -> anyhow::Result<Keys> {
    let mut secret = api.get(name).await?;
    if secret.data.as_ref().is_none_or(|data| data.is_empty()) {
        let webhook = rcgen::generate_simple_self_signed([host_name.into()])?;
        let values = [
            Identity::generate_pkcs8()?,
            webhook.signing_key.serialize_pem().into(),
            webhook.cert.pem().into(),
        ];
        secret.data =
            Some(ENTRIES.map(String::from).into_iter().zip(values.map(ByteString)).collect());
        secret = match api.replace(name, &PostParams::default(), &secret).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => api.get(name).await?,
            result => result?,
        };
    }
    let data = secret.data.unwrap_or_default();
    let [coordinator, key, certificate] = ENTRIES.map(|entry| {
        data.get(entry)
            .map(|value| &value.0[..])
            .with_context(|| format!("it has no entry named {entry}"))
    });
    let certificate = certificate?;
    // The API server is the webhook's only client, and it chooses the key exchange. X25519 alone
    // would shut out an API server that runs in FIPS mode.
    #[allow(deprecated, reason = "the key exchange is not post-quantum; the docs say so")]
    let webhook = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    )
    .with_safe_default_protocol_versions()?
    .with_no_client_auth()
    .with_single_cert(
        vec![CertificateDer::from_pem_slice(certificate)?],
        PrivateKeyDer::from_pem_slice(key?)?,
    )?;
    Ok(Keys {
        coordinator: Identity::from_pkcs8(coordinator?)?,
        webhook: webhook.into(),
        certificate: certificate.into(),
    })
}
