//! A request that has been started, and its outcome.

use std::{sync::Mutex, time::Duration};

use paceline_core::Rank;
use paceline_protocol::{Agreement, Reply};

use crate::{
    Error, Result, backend::Started, buffer::OwnedArray, communicator::Communicator, entry::Entry,
    fused::Unpack, request::Handed,
};

#[derive(Default)]
pub struct Outcome {
    /// The arrays that the library made.
    pub arrays: Vec<OwnedArray>,
    /// Whether the call gave an array, new or not. A `load` may find none.
    pub has_array: bool,
    /// Set by `recv`.
    pub sender: Option<Rank>,
    /// Set by `connect`, `split` and `regroup`.
    pub communicator: Option<Communicator>,
    /// Set by `agree`.
    pub agreement: Option<Agreement>,
    /// Collectives that the caller is to carry out itself, as it offered.
    pub handed: Vec<Handed>,
}

impl Outcome {
    /// Adds the result of a call that has finished.
    fn add(&mut self, call: &Started) -> Result<()> {
        let Some(Entry { result: Some(result), made, offered, input, output, .. }) = call.take()?
        else {
            return Err(Error::usage("the call's result has already been taken"));
        };
        match result? {
            Reply::Nothing => {}
            Reply::Handed(handover) => {
                let operation =
                    *offered.ok_or_else(|| Error::usage("the sidecar handed back a call"))?;
                self.handed.push(Handed { handover: *handover, operation, input, output });
            }
            Reply::Agreed(agreement) => self.agreement = Some(agreement),
            Reply::Array { sender, .. } => {
                self.arrays.extend(made.transpose()?);
                self.has_array = true;
                self.sender = sender;
            }
            Reply::Group(info) => {
                self.communicator = Some(Communicator::new(call.backend.clone(), info, None))
            }
        }
        Ok(())
    }
}

/// Dropping it before it has finished cancels the call, and the other ranks see this one as lost.
pub struct Pending {
    pub(crate) calls: Vec<Started>,
    pub(crate) unpack: Mutex<Option<Unpack>>,
    /// Keeps the call's communicator open.
    pub(crate) _group: Option<Communicator>,
}

impl Pending {
    /// Waits for at most `patience` on each of its parts, and returns whether it has finished.
    pub fn wait_for(&self, patience: Duration) -> bool {
        self.calls.iter().all(|call| call.wait_for(patience))
    }

    pub fn wait(&self) -> Result<Outcome> {
        while !self.wait_for(Duration::from_secs(1)) {}
        let mut outcome = Outcome::default();
        self.calls.iter().try_for_each(|call| outcome.add(call))?;
        if let Some(unpack) = self.unpack.lock().ok().and_then(|mut unpack| unpack.take())
            && let Some(mut gathered) = outcome.arrays.pop()
        {
            outcome.arrays = unpack.unpack(gathered.bytes_mut())?;
        }
        Ok(outcome)
    }

    /// Gives the call up, if it has not finished. Its arrays are not touched after this.
    pub fn cancel(&self) {
        self.calls.iter().for_each(Started::cancel);
    }
}
