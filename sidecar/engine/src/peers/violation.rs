//! The error for a frame that no correct sidecar would send.

use paceline_core::PodIndex;

/// A protocol violation: the pod, and words that complete "its sidecar sent ...".
#[derive(Debug, Clone, Copy)]
pub struct Violation(pub PodIndex, pub &'static str);
