//! The loops behind the kernels, compiled once for each instruction set and chosen at run
//! time. NEON is part of every AArch64 target, so there the default version uses it.
//!
//! The loops take bytes of any alignment, since chunks lie wherever a frame or a staging buffer put
//! them.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

macro_rules! vectorised {
    ($($function:item)+) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl",
            "x86_64+avx2",
        ))]
        $function
    )+};
}

pub(super) use vectorised;

vectorised! {
    /// `into[i] = f(into[i], from[i])`
    pub fn zip<T: Pod>(into: &mut [u8], from: &[u8], f: impl Fn(T, T) -> T) {
        for (a, b) in into.chunks_exact_mut(size_of::<T>()).zip(from.chunks_exact(size_of::<T>())) {
            a.copy_from_slice(bytes_of(&f(pod_read_unaligned(a), pod_read_unaligned(b))));
        }
    }

    /// `values[i] = f(values[i])`
    pub fn map<T: Pod>(values: &mut [u8], f: impl Fn(T) -> T) {
        for a in values.chunks_exact_mut(size_of::<T>()) {
            a.copy_from_slice(bytes_of(&f(pod_read_unaligned(a))));
        }
    }

    /// `into[i] = f(from[i])`
    pub fn convert<A: Pod, B: Pod>(into: &mut [u8], from: &[u8], f: impl Fn(A) -> B) {
        for (b, a) in into.chunks_exact_mut(size_of::<B>()).zip(from.chunks_exact(size_of::<A>())) {
            b.copy_from_slice(bytes_of(&f(pod_read_unaligned(a))));
        }
    }
}
