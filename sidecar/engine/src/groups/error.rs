//! The ways in which a group can fail.

use paceline_protocol::Fault;

use crate::peers::Violation;

#[derive(Debug)]
pub enum GroupError {
    /// A peer has broken the protocol, which aborts the whole epoch.
    Violation(Violation),
    /// Every pod of the group finds this fault by itself, so none has to be told.
    SeenByAll(Fault),
    /// Only this pod knows of the fault, and must send the others a failure report.
    SeenHere(Fault),
}

impl From<Violation> for GroupError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}
