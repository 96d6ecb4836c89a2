//! The memory that holds checkpoints. Sends and receives use it as they use a client's shared memory.

use std::collections::BTreeMap;

use paceline_core::{ArraySpec, DType};
use paceline_protocol::{Fault, LocalRank, Operation, checkpoint};

use crate::{
    interface::{Call, Input, Output},
    memory::Region,
};

/// Sizes are rounded up to this, so that an area keeps its pages when its size changes a little.
const GRAIN_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Areas {
    held_bytes: u64,
    regions: BTreeMap<(LocalRank, String), Region>,
}

impl Areas {
    pub fn held_bytes(&self) -> u64 {
        self.held_bytes
    }

    /// Changes nothing, and returns what all areas would take, if that is more than `room_bytes`.
    pub fn reserve(
        &mut self,
        rank: LocalRank,
        key: &str,
        bytes: u64,
        room_bytes: u64,
    ) -> Result<(), u64> {
        let bytes = bytes.checked_next_multiple_of(GRAIN_BYTES).unwrap_or(u64::MAX);
        let key = (rank, key.to_owned());
        let old = self.regions.get(&key);
        let others_bytes = self.held_bytes - old.map_or(0, |old| old.bytes() as u64);
        let total_bytes = others_bytes.saturating_add(bytes);
        if total_bytes > room_bytes {
            return Err(total_bytes);
        }
        // A lane may still be writing a chunk of a transfer that has failed.
        if !old.is_some_and(|old| old.bytes() as u64 == bytes && old.is_only_user()) {
            self.regions.remove(&key);
            if bytes > 0 {
                self.regions.insert(key, Region::new(vec![0; bytes as usize]));
            }
        }
        self.held_bytes = total_bytes;
        Ok(())
    }

    /// Turns a send from an area, or a receive into one, into an ordinary one.
    pub fn resolve(&self, call: &mut Call) -> Result<(), Fault> {
        let find = |key: &String, offset| {
            let region = self.regions.get(&(call.local_rank, key.clone()));
            let missing = || Fault::usage(format!("this rank has no such bytes in {key:?}"));
            region.and_then(|region| region.skip(offset)).ok_or_else(missing)
        };
        let array = |bytes| ArraySpec::new(DType::UInt8, &[bytes]);
        match call.operation {
            Operation::Checkpoint(checkpoint::Call::Send { ref key, offset, bytes, dst, tag }) => {
                call.input = Input::Shared(find(key, offset)?);
                call.operation = Operation::Send { array: array(bytes), dst, tag };
            }
            Operation::Checkpoint(checkpoint::Call::Recv { ref key, bytes, src, tag }) => {
                call.output = Output::Shared(find(key, 0)?);
                call.operation = Operation::Recv { src: Some(src), tag, array: Some(array(bytes)) };
            }
            _ => {}
        }
        Ok(())
    }
}
