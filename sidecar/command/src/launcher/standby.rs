//! Processes that have imported torch and wait to become ranks, which saves most of a restart.
//!
//! A server, `paceline._standby`, imports once and forks a *spare* for each of the pod's ranks. It
//! is passed three descriptors for each: a channel, and the spare's output and errors. The spare
//! becomes our child, writes its id to the channel, and reads its variables from there.

use std::{
    cell::RefCell,
    ffi::OsString,
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    path::Path,
    rc::Rc,
};

use paceline_io::socket;
use rustix::process::{Pid, Signal};
use tokio::{
    io::AsyncReadExt,
    sync::{Notify, watch},
    task::AbortHandle,
};

use crate::{
    children::{Child, Children, Group},
    output::Tail,
};

struct Spare {
    child: Child,
    errors: Tail,
    channel: UnixStream,
}

struct Pool {
    spares: RefCell<Vec<Spare>>,
    taken: Notify,
    /// True while more spares are on their way.
    is_filling: watch::Sender<bool>,
}

pub struct Standby {
    server: Group,
    pool: Rc<Pool>,
    filling: AbortHandle,
}

/// The server's command, if the ranks' command is Python with a script or a module.
pub fn server_command(command: &[OsString]) -> Option<Vec<OsString>> {
    let version = Path::new(command.first()?).file_name()?.to_str()?.strip_prefix("python")?;
    if !version.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return None;
    }
    let mut at = 1;
    loop {
        match command.get(at)?.as_bytes() {
            b"-W" | b"-X" => at += 2,
            [b'-', b'W' | b'X', ..] => at += 1,
            [b'-', flags @ ..]
                if !flags.is_empty() && flags.iter().all(|f| b"bBOPsu".contains(f)) =>
            {
                at += 1
            }
            [b'-', rest @ ..] if rest != b"m" => return None,
            _ => break,
        }
    }
    let server = ["-m", "paceline._standby"].map(OsString::from);
    Some([&command[..at], &server, &command[at..]].concat())
}

impl Standby {
    pub fn start(
        children: &Children,
        command: &[OsString],
        variables: &[(&str, OsString)],
        ranks: u32,
    ) -> io::Result<Self> {
        let (requests, theirs) = UnixStream::pair()?;
        let server = children.spawn(command, variables, OwnedFd::from(theirs).into(), None)?.group;
        let is_filling = watch::Sender::new(true);
        let pool = Rc::new(Pool { spares: RefCell::default(), taken: Notify::new(), is_filling });
        let (filled, children) = (pool.clone(), children.clone());
        let filling = async move {
            // If the server fails, ranks start from their command.
            let _ = fill(&filled, &children, requests, ranks).await;
            filled.is_filling.send_replace(false);
        };
        Ok(Self { server, pool, filling: tokio::task::spawn_local(filling).abort_handle() })
    }

    /// Completes once each rank has a spare, or the server has failed.
    pub fn settled(&self) -> impl Future<Output = ()> + use<> {
        let mut is_filling = self.pool.is_filling.subscribe();
        async move { drop(is_filling.wait_for(|is_filling| !is_filling).await) }
    }

    /// Makes a spare run the program, if one is ready.
    pub fn start_rank(&self, variables: &[(&str, OsString)]) -> Option<(Child, Tail)> {
        let Spare { child, errors, mut channel } = self.pool.spares.borrow_mut().pop()?;
        self.pool.is_filling.send_replace(!self.filling.is_finished());
        self.pool.taken.notify_one();
        let entry = |(name, value): &(&str, OsString)| {
            [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat()
        };
        channel.write_all(&variables.iter().flat_map(entry).collect::<Vec<_>>()).ok()?;
        Some((child, errors))
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.filling.abort();
        self.server.signal(Signal::KILL);
        // A spare ends when its channel does.
        self.pool.spares.take();
    }
}

/// Keeps `ranks` spares ready.
async fn fill(
    pool: &Pool,
    children: &Children,
    requests: UnixStream,
    ranks: u32,
) -> io::Result<()> {
    loop {
        while pool.spares.borrow().len() >= ranks as usize {
            pool.is_filling.send_replace(false);
            pool.taken.notified().await;
        }
        let ((channel, theirs), out, err) = (UnixStream::pair()?, io::pipe()?, io::pipe()?);
        for descriptor in [OwnedFd::from(theirs), out.1.into(), err.1.into()] {
            socket::pass(&requests, descriptor.as_fd())?;
        }
        channel.set_nonblocking(true)?;
        let mut channel = tokio::net::UnixStream::from_std(channel)?;
        let pid = Pid::from_raw(channel.read_i32().await?.max(0));
        let channel = channel.into_std()?;
        channel.set_nonblocking(false)?;
        let errors = Tail::default();
        let pid = pid.ok_or(io::ErrorKind::InvalidData)?;
        let child = children.adopt(pid, out.0, err.0, errors.clone())?;
        pool.spares.borrow_mut().push(Spare { child, errors, channel });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(command: &str) -> Option<String> {
        let words: Vec<_> = command.split(' ').map(OsString::from).collect();
        Some(server_command(&words)?.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn python_keeps_its_options_and_the_program_its_arguments() {
        for (python, program) in [
            ("python", "train.py -u"),
            ("/opt/bin/python3.12 -uB -X dev -Werror", "-m train --steps 3"),
        ] {
            let expected = format!("{python} -m paceline._standby {program}");
            assert_eq!(server(&format!("{python} {program}")), Some(expected));
        }
    }

    #[test]
    fn other_commands_have_no_server() {
        for command in ["sh -c x", "python", "python -c x", "python -", "python-x a", "python -S a"]
        {
            assert_eq!(server(command), None, "{command}");
        }
    }
}
