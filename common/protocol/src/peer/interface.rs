//! Which of a pod's networks carries its links.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;

/// Linux's limit.
const NAME_BYTES: usize = 15;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Interface {
    Named(String),
    /// For nodes whose interfaces have different names.
    InSubnet(IpNet),
}

impl Interface {
    pub fn has(&self, name: &str, address: IpAddr) -> bool {
        match self {
            Self::Named(wanted) => wanted.eq_ignore_ascii_case(name),
            Self::InSubnet(subnet) => subnet.contains(&address),
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => name.fmt(f),
            Self::InSubnet(subnet) => subnet.fmt(f),
        }
    }
}

impl FromStr for Interface {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_name = (1..=NAME_BYTES).contains(&text.len())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        let named = is_name.then(|| Self::Named(text.into()));
        let subnet = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        subnet.ok().map(Self::InSubnet).or(named).ok_or_else(|| {
            format!("{text:?} is neither an interface's name, such as net1, nor a subnet, such as 10.1.0.0/16")
        })
    }
}
