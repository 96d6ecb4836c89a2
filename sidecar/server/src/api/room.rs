//! The memory that HTTP bodies may take, shared by all ranks of the pod.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use paceline_engine::Output;
use paceline_protocol::{Fault, Reply, limits};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Clone)]
pub struct Room(Arc<Semaphore>);

impl Default for Room {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(limits::ALL_BODIES_BYTES as usize)))
    }
}

impl Room {
    /// Fails instead of waiting, since the requests that use the memory may wait for this very call.
    pub fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Fault> {
        let share =
            bytes.try_into().ok().and_then(|n| self.0.clone().try_acquire_many_owned(n).ok());
        share.ok_or_else(|| {
            Fault::limit(format!(
                "a pod's unfinished requests and replies may use at most {} GiB in total",
                limits::ALL_BODIES_BYTES >> 30
            ))
        })
    }

    /// An output that takes its share once the engine knows its size.
    pub fn for_reply(&self) -> (Output, ReplyShare) {
        let room = self.clone();
        let share = Arc::new(OnceLock::new());
        let taken = share.clone();
        let reserve = move |bytes| {
            bytes <= limits::BODY_BYTES
                && room.take(bytes as usize).is_ok_and(|share| taken.set(share).is_ok())
        };
        (Output::Returned { reserve: Box::new(reserve) }, ReplyShare(share))
    }
}

pub struct ReplyShare(Arc<OnceLock<OwnedSemaphorePermit>>);

impl ReplyShare {
    /// Makes the share last as long as the reply's bytes, which is until the client has read them.
    pub fn attach(self, mut reply: Reply) -> Reply {
        if let Reply::Array { data: Some(data), .. } = &mut reply {
            *data = Bytes::from_owner(Counted { data: std::mem::take(data), _share: self.0 });
        }
        reply
    }
}

struct Counted {
    data: Bytes,
    _share: Arc<OnceLock<OwnedSemaphorePermit>>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[cfg(test)]
mod tests {
    use paceline_core::{ArraySpec, DType};

    use super::*;

    fn reserve(room: &Room, bytes: u64) -> Option<Reply> {
        let (Output::Returned { mut reserve }, share) = room.for_reply() else { panic!() };
        let array = ArraySpec::new(DType::UInt8, &[1]);
        let data = Some(vec![1].into());
        reserve(bytes).then(|| share.attach(Reply::Array { array, sender: None, data }))
    }

    #[test]
    fn replies_hold_their_room_until_their_bytes_are_dropped() {
        let room = Room::default();
        assert!(reserve(&room, limits::BODY_BYTES + 1).is_none());
        let mut replies: Vec<_> =
            (0..9).filter_map(|_| reserve(&room, limits::BODY_BYTES)).collect();
        assert_eq!(replies.len(), 4);
        assert!(room.take(1).unwrap_err().detail.contains("4 GiB in total"));
        replies.pop();
        assert!(room.take(1 << 30).is_ok());
    }
}
