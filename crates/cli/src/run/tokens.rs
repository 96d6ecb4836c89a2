//! How a local job's sidecars prove who they are: each pod gets a secret of its own, in a file
//! that only this user can read. It appears in no argument and no environment.

use std::{net::IpAddr, sync::Arc};

use paceline_coordinator::{Admission, Authenticator, Denial, Job};
use paceline_core::PodIndex;
use paceline_protocol::roster::PublicKey;
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

pub struct Tokens {
    job: Arc<Job>,
    pub secrets: Vec<String>,
}

impl Tokens {
    pub fn new(job: Arc<Job>, pods: u32) -> anyhow::Result<Self> {
        let secret = |_| {
            let mut bytes = [0; 32];
            SystemRandom::new()
                .fill(&mut bytes)
                .map_err(|_| anyhow::anyhow!("the system has no random numbers"))?;
            Ok(hex::encode(bytes))
        };
        Ok(Self { job, secrets: (0..pods).map(secret).collect::<anyhow::Result<_>>()? })
    }
}

impl Authenticator for Tokens {
    async fn admit(&self, token: &str, _: PublicKey, from: IpAddr) -> Result<Admission, Denial> {
        let is_token = |secret: &String| secret.as_bytes().ct_eq(token.as_bytes()).into();
        let index = self
            .secrets
            .iter()
            .position(is_token)
            .ok_or_else(|| Denial::Refused("its token is not one of this job's".into()))?;
        let node = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Ok(Admission {
            job: self.job.clone(),
            index: PodIndex(index as u32),
            name: index.to_string(),
            node,
            address: from,
        })
    }
}
