//! What carries frames between a job's pods.

use std::{fmt, str::FromStr};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Quic,
    /// With TLS.
    Tcp,
    /// TLS proves the keys, and the frames then go in the clear.
    TcpPlain,
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Quic, Self::Tcp, Self::TcpPlain];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["quic", "tcp", "tcp-plain"][*self as usize])
    }
}

impl FromStr for Transport {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let known = Self::ALL.into_iter().find(|transport| transport.to_string() == name);
        known.ok_or_else(|| {
            format!(
                "unknown transport {text:?}; the choices are {}",
                paceline_core::list(Self::ALL)
            )
        })
    }
}
