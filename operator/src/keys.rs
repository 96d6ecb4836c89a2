//! The operator's keys, in a Secret that the operator makes itself, so that no deployment tool
//! resets it. Deleting that Secret rotates the keys.
//!
//! Release 0.1.0 kept them in the chart's Secret, from where they are taken over once.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Context;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
};
use paceline_identity::Identity;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;

/// The Secret's entries. The number in each name is the version of its format. The coordinator's
/// key is PKCS #8, and the webhook's key and certificate are PEM.
const ENTRIES: [&str; 3] = ["coordinator-1.key", "webhook-1.key", "webhook-1.crt"];
/// On the chart's Secret, this annotation keeps a rotation from bringing its keys back.
const MOVED: &str = "paceline.dev/moved-to";

type Entries = BTreeMap<String, ByteString>;

pub struct Keys {
    entries: Entries,
    pub coordinator: Identity,
    pub webhook: Arc<rustls::ServerConfig>,
    pub certificate: Vec<u8>,
}

fn secret_name(name: &str) -> String {
    format!("{name}-keys")
}

fn generate(host_name: &str) -> anyhow::Result<Entries> {
    let webhook = rcgen::generate_simple_self_signed([host_name.into()])?;
    let values = [
        Identity::generate_pkcs8()?,
        webhook.signing_key.serialize_pem().into(),
        webhook.cert.pem().into(),
    ];
    Ok(ENTRIES.map(String::from).into_iter().zip(values.map(ByteString)).collect())
}

async fn find_or_make(api: &Api<Secret>, name: &str, host_name: &str) -> anyhow::Result<Secret> {
    let is_unused = |old: &Secret| {
        old.data.iter().any(|data| !data.is_empty()) && !old.annotations().contains_key(MOVED)
    };
    let old = api.get_opt(name).await?.filter(is_unused);
    let own = secret_name(name);
    let secret = match api.get_opt(&own).await? {
        Some(secret) => secret,
        None => {
            let inherited = old.as_ref().and_then(|old| old.data.clone());
            let data = Some(inherited.map_or_else(|| generate(host_name), Ok)?);
            let metadata = ObjectMeta { name: Some(own.clone()), ..ObjectMeta::default() };
            let secret = Secret { metadata, data, ..Secret::default() };
            match api.create(&PostParams::default(), &secret).await {
                Err(kube::Error::Api(status)) if status.code == 409 => api.get(&own).await?,
                result => result?,
            }
        }
    };
    if old.is_some() {
        let mark = Patch::Merge(json!({"metadata": {"annotations": {MOVED: own}}}));
        api.patch(name, &PatchParams::default(), &mark).await?;
    }
    Ok(secret)
}

impl Keys {
    /// Whether the Secret is known to be gone, or to hold other keys.
    pub async fn are_outdated(&self, api: &Api<Secret>, name: &str) -> bool {
        let found = api.get_opt(&secret_name(name)).await;
        found.is_ok_and(|secret| secret.and_then(|it| it.data).as_ref() != Some(&self.entries))
    }
}

pub async fn load(api: &Api<Secret>, name: &str, host_name: &str) -> anyhow::Result<Keys> {
    let secret = find_or_make(api, name, host_name).await?;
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
        entries: data,
    })
}
