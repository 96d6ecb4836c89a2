//! Which rank failed first, and how.

use std::{fmt, process::ExitCode};

use paceline_protocol::{
    Fault,
    launch::{Ending, FOLLOW_ON},
};

use crate::output::Tail;

/// A rank that did not exit with status 0.
#[derive(Clone)]
pub struct Failure {
    pub rank: u32,
    pub ending: Ending,
    /// The error that its last call ended with.
    pub last_fault: Option<Fault>,
    /// The launcher ended it, after its grace period.
    pub terminated: bool,
    /// The end of its standard error.
    pub errors: Tail,
}

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.ending {
            Ending::Status(status) => status as u8,
            Ending::Signal(signal) => 128 + signal as u8,
            Ending::Other(_) | Ending::Detached => 1,
        })
    }

    /// The message for one pod's log. A pod cannot tell whether a rank that exited after a failed
    /// call was the first to fail, so this does not claim it.
    pub fn seen_alone(&self) -> String {
        match &self.last_fault {
            Some(fault) => format!("rank {} {}{FOLLOW_ON}{fault}", self.rank, self.ending),
            None => self.to_string(),
        }
    }

    /// The failure that the others follow from. A rank that was told of another's loss can be
    /// quicker to exit than that rank itself.
    pub fn first(failures: &[Self]) -> Option<&Self> {
        let own = |failure: &&Self| failure.last_fault.is_none() && !failure.terminated;
        let first = failures.first()?;
        let blamed = |failure: &&Self| {
            first
                .last_fault
                .as_ref()
                .is_some_and(|fault| fault.ranks.iter().any(|rank| rank.0 == failure.rank))
        };
        Some(failures.iter().filter(own).find(blamed).unwrap_or(first))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} failed first: it {}", self.rank, self.ending)?;
        match &self.last_fault {
            Some(fault) => write!(f, "{FOLLOW_ON}{fault}"),
            None => Ok(()),
        }
    }
}
