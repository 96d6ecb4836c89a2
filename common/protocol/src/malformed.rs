//! Errors for what another process has sent.

/// Bytes from another process that do not follow the protocol.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

/// Says which of two parties to upgrade. `parties` has the name and protocol version of each.
pub fn version_mismatch(protocol: &str, parties: [(&str, u32); 2]) -> String {
    let [(one, ones), (other, others)] = parties;
    let older = if ones < others { one } else { other };
    format!(
        "{one} speaks version {ones} of the {protocol} protocol, and {other} version {others}; \
         upgrade {older}"
    )
}
