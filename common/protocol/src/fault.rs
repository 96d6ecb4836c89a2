//! Why a call failed, and who is at fault.

use paceline_core::{Invalid, RankSet};
use serde::{Deserialize, Serialize};

const BEFORE_CAUSE: &str = " failed: ";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum FaultKind {
    /// The call was refused before anything was sent.
    Usage,
    /// The call was refused because it exceeds a documented limit.
    Limit,
    /// The ranks' calls differ, or their sizes do not fit together.
    Mismatch,
    /// A trainer, a pod or a link is gone.
    PeerLost,
    /// The timeout passed.
    Stall,
    /// The job no longer needs this rank, which should exit with status 0.
    Dismissed,
    /// A rank gave a NaN or an infinity to a reduction, in a job that checks. The group stays
    /// usable.
    NonFinite,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Fault {
    pub kind: FaultKind,
    /// The ranks at fault, as the failed call's epoch numbers its world.
    pub ranks: RankSet,
    pub detail: String,
}

impl Fault {
    pub fn new(kind: FaultKind, ranks: RankSet, detail: impl Into<String>) -> Self {
        Self { kind, ranks, detail: detail.into() }
    }

    pub fn usage(detail: impl Into<String>) -> Self {
        Self::new(FaultKind::Usage, RankSet::default(), detail)
    }

    pub fn limit(detail: impl Into<String>) -> Self {
        Self::new(FaultKind::Limit, RankSet::default(), detail)
    }

    /// Puts the call's name in front of a cause that ended several calls.
    pub fn name_call(&mut self, call: impl std::fmt::Display) {
        self.detail = format!("{call}{BEFORE_CAUSE}{}", self.detail);
    }

    /// The detail, without what [`name_call`](Self::name_call) added.
    pub fn cause(&self) -> &str {
        self.detail.split_once(BEFORE_CAUSE).map_or(&self.detail, |(_, cause)| cause)
    }

    /// Whether the caller's own arguments were the cause.
    pub fn is_refusal(&self) -> bool {
        matches!(self.kind, FaultKind::Usage | FaultKind::Limit)
    }
}

impl From<Invalid> for Fault {
    fn from(invalid: Invalid) -> Self {
        Self::usage(invalid.0)
    }
}
