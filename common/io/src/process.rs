//! What the kernel says of a process, for telling the callers of one rank apart.

use std::{fs, time::Duration};

use paceline_protocol::session::Process;
use rustix::{
    param::clock_ticks_per_second,
    time::{ClockId, clock_gettime},
};

/// In a process's flags. It is set before the process closes its files.
const EXITING: u64 = 0x4;

/// The time since the machine started, which all of a pod's containers share.
pub fn uptime() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

/// `None` if the process has begun to exit, or cannot be seen from here.
pub fn running(id: u32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    // The second field is the program's name, in parentheses, and may hold any bytes.
    let rest = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let field = |number: usize| rest.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    let (parent, flags, start_ticks) = (field(4)?, field(9)?, field(22)?);
    let tick_end_us = (start_ticks + 1) * 1_000_000 / clock_ticks_per_second();
    let process = Process { id, parent: parent.try_into().ok()?, started_by_us: tick_end_us };
    (flags & EXITING == 0).then_some(process)
}
