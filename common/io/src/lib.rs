//! The operating system's part in Paceline's protocols, which clients, sidecars and the
//! coordinator have in common. The formats themselves are in `paceline-protocol`.

mod cpu;
mod keep_alive;
#[cfg(feature = "lines")]
mod lines;
pub mod process;
mod ring;
mod shared;
pub mod socket;
mod spin;

pub use cpu::CpuQuota;
pub use keep_alive::keep_alive;
#[cfg(feature = "lines")]
pub use lines::Lines;
pub use ring::Channel;
pub use shared::Shared;
pub use spin::{ClientSpin, spin_time};
