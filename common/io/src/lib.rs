//! The operating system's part in Paceline's protocols, which clients, sidecars and the
//! coordinator have in common. The formats themselves are in `paceline-protocol`.

mod cpu;
mod files;
mod keep_alive;
#[cfg(feature = "lines")]
mod lines;
pub mod process;
mod ring;
mod shared;
pub mod socket;
mod spin;
mod starvation;

pub use cpu::CpuQuota;
pub use files::allow_open_files;
pub use keep_alive::keep_alive;
#[cfg(feature = "lines")]
pub use lines::{Lines, to_line, write_line};
pub use ring::Channel;
pub use shared::Shared;
pub use spin::Spin;
pub use starvation::newly_starved;
