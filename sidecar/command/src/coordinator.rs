//! The coordinator of a job that has no operator. Each pod proves who it is with a secret of its
//! own, in a file that only this user can read. That appears in no argument and no environment.

use std::{
    convert::Infallible,
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
};

use anyhow::Context;
use paceline_coordinator::{Admission, Authenticator, Denial, Job, StoreError};
use paceline_core::PodIndex;
use paceline_identity::Identity;
use paceline_io::allow_open_files;
use paceline_protocol::{LocalRank, launch::rank_socket, limits, roster::PublicKey};
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tempfile::TempDir;

use crate::sidecar;

/// Descriptors that do not belong to any pod.
pub const OTHER_FILES: u64 = 256;

/// What a pod needs to join.
#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    coordinator: SocketAddr,
    key: PublicKey,
    token: String,
}

impl Invitation {
    /// Puts the secret into the pod's folder, and returns its sidecar's arguments.
    pub fn accept(self, sockets: &Path, job: sidecar::JobArgs) -> anyhow::Result<sidecar::Args> {
        let longest = rank_socket(sockets, LocalRank(limits::RANKS_PER_POD));
        std::os::unix::net::SocketAddr::from_pathname(&longest).with_context(|| {
            format!(
                "{} is too long a path for a socket; set TMPDIR to a shorter one",
                longest.display()
            )
        })?;
        let token_file = sockets.join("token");
        fs::create_dir_all(sockets).and_then(|()| fs::write(&token_file, self.token))?;
        Ok(sidecar::Args {
            sockets: sockets.into(),
            coordinator: self.coordinator,
            coordinator_key: self.key,
            coordinator_file: None,
            memory_limit: None,
            token_file,
            address: None,
            install: false,
            job,
        })
    }
}

pub fn private_folder() -> anyhow::Result<TempDir> {
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("paceline-").permissions(private).tempdir();
    folder.context("cannot make a folder for the sockets")
}

/// Serves the job for as long as the runtime lasts. It has a pod on each of `nodes`.
pub fn start(job: &Arc<Job>, bind: IpAddr, nodes: Vec<String>) -> anyhow::Result<Vec<Invitation>> {
    allow_open_files(OTHER_FILES + 2 * nodes.len() as u64);
    let listener = paceline_coordinator::listen((bind, 0).into())
        .with_context(|| format!("cannot listen on {bind}"))?;
    let coordinator = listener.local_addr()?;
    let identity = Identity::generate()?;
    let driven = job.clone();
    // This coordinator is the only one that the job will have, so rosters need no store.
    tokio::spawn(
        async move { driven.drive(|_| async { Ok::<_, StoreError<Infallible>>(()) }).await },
    );
    let key = identity.public_key();
    let tokens = Tokens::new(job.clone(), nodes)?;
    let invite = |token: &String| Invitation { coordinator, key, token: token.clone() };
    let invitations = tokens.secrets.iter().map(invite).collect();
    tokio::spawn(paceline_coordinator::serve(listener, identity, tokens));
    Ok(invitations)
}

struct Tokens {
    job: Arc<Job>,
    /// Each begins with its pod's index and a dot.
    secrets: Vec<String>,
    nodes: Vec<String>,
}

impl Tokens {
    fn new(job: Arc<Job>, nodes: Vec<String>) -> anyhow::Result<Self> {
        let secret = |index| {
            let mut bytes = [0; 32];
            SystemRandom::new()
                .fill(&mut bytes)
                .map_err(|_| anyhow::anyhow!("the system has no random numbers"))?;
            Ok(format!("{index}.{}", hex::encode(bytes)))
        };
        let secrets = (0..nodes.len()).map(secret).collect::<anyhow::Result<_>>()?;
        Ok(Self { job, secrets, nodes })
    }
}

impl Authenticator for Tokens {
    async fn admit(&self, token: &str, _: PublicKey, from: IpAddr) -> Result<Admission, Denial> {
        let is_token = |secret: &String| secret.as_bytes().ct_eq(token.as_bytes()).into();
        let index = (token.split_once('.').and_then(|(index, _)| index.parse::<usize>().ok()))
            .filter(|index| self.secrets.get(*index).is_some_and(is_token))
            .ok_or_else(|| Denial::Refused("its token is not one of this job's".into()))?;
        Ok(Admission {
            job: self.job.clone(),
            index: PodIndex(index as u32),
            name: index.to_string(),
            node: self.nodes[index].clone(),
            zone: None,
            address: from,
            may_choose_address: true,
        })
    }
}
