//! The addresses that a sidecar listens on.

use std::{io, net::IpAddr};

use paceline_protocol::peer::Interface;

use crate::{config::Config, link};

/// The address that the coordinator knows the pod by.
pub fn usual(config: &Config) -> io::Result<IpAddr> {
    let towards_coordinator = || link::route(config.coordinator).map(|route| route.source);
    Ok(config.address.map_or_else(towards_coordinator, Ok)?.to_canonical())
}

/// An address on the interface, if possible of the same family as `usual`, so that all pods agree.
/// Link-local addresses are left out, since a roster cannot say which link they are on.
pub fn on(interface: &Interface, usual: IpAddr) -> io::Result<IpAddr> {
    let mut all = if_addrs::get_if_addrs()?;
    all.retain(|found| !found.is_link_local());
    let fitting = all.iter().filter(|found| interface.has(&found.name, found.ip()));
    let chosen = fitting.map(|found| found.ip()).min_by_key(|ip| ip.is_ipv4() != usual.is_ipv4());
    chosen.ok_or_else(|| {
        let choices = all.iter().map(|found| format!("{} ({})", found.name, found.ip()));
        let choices = paceline_core::list(choices);
        io::Error::other(format!("this pod has no address on {interface}; it has {choices}"))
    })
}
