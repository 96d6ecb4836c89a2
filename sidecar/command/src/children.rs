//! Child processes that cannot be left behind.
//!
//! Each child leads a process group, so that a signal reaches whatever it started, and it is killed
//! if we die. We adopt orphans, reap them as they end, and kill the rest before we exit.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsString,
    fs, io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Command, Stdio},
    rc::Rc,
    thread,
    time::Duration,
};

use paceline_protocol::launch::Ending;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use tokio::{
    net::unix::pipe,
    runtime,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use crate::output::{Stream, Tail};

/// How long leftover processes, such as a `tee`, have to finish their output.
const OUTPUT_TIME: Duration = Duration::from_secs(1);
/// How long killed processes have to go. One that is stuck in the kernel is then left.
const SWEEP_TIME: Duration = Duration::from_secs(10);

/// The process group of one child.
#[derive(Clone, Copy)]
pub struct Group(Pid);

impl Group {
    pub fn signal(self, signal: Signal) {
        // This fails only if all of the group has ended.
        let _ = process::kill_process_group(self.0, signal);
    }
}

pub struct Child {
    pub group: Group,
    ending: oneshot::Receiver<Ending>,
}

impl Child {
    pub async fn ending(self) -> Ending {
        self.ending.await.unwrap_or_else(|_| Ending::Other("was not seen to end".into()))
    }
}

#[derive(Clone)]
pub struct Children {
    waiting: Rc<RefCell<HashMap<Pid, oneshot::Sender<Ending>>>>,
    /// Forwards all children's output. It has a thread of its own, because writing may block.
    forwarder: runtime::Handle,
    /// Each task that forwards output holds a clone.
    forwarding: mpsc::Sender<()>,
}

/// Ends what is left of the children.
pub struct Sweeper(mpsc::Receiver<()>);

impl Children {
    pub fn new() -> io::Result<(Self, Sweeper)> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let (forwarding, forwarded) = mpsc::channel(1);
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let forwarder = runtime.handle().clone();
        thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        let children = Self { waiting: Rc::default(), forwarder, forwarding };
        let waiting = children.waiting.clone();
        let mut ended = signal(SignalKind::child())?;
        tokio::task::spawn_local(async move {
            while ended.recv().await.is_some() {
                while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
                    let killed = status.terminating_signal().map(Ending::Signal);
                    let ending =
                        killed.unwrap_or(Ending::Status(status.exit_status().unwrap_or(1)));
                    if let Some(waiter) = waiting.borrow_mut().remove(&pid) {
                        let _ = waiter.send(ending);
                    }
                }
            }
        });
        Ok((children, Sweeper(forwarded)))
    }

    pub fn spawn(
        &self,
        words: &[OsString],
        variables: &[(&str, OsString)],
        input: Stdio,
        errors: Option<Tail>,
    ) -> io::Result<Child> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(variables.iter().cloned()).process_group(0);
        command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let parent = process::getpid();
        let die_with_parent = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // No signal comes for a parent that has died already.
            (process::getppid() == Some(parent)).then_some(()).ok_or(io::ErrorKind::Other.into())
        };
        // SAFETY: the closure only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        let mut child = command.spawn()?;
        self.forward(Stream::Out, child.stdout.take(), None)?;
        self.forward(Stream::Err, child.stderr.take(), errors)?;
        Ok(self.watch(Pid::from_child(&child)))
    }

    /// Takes charge of an orphan that has made itself the leader of a process group.
    pub fn adopt(
        &self,
        pid: Pid,
        out: io::PipeReader,
        err: io::PipeReader,
        errors: Tail,
    ) -> io::Result<Child> {
        // This fails for a process that is not our child.
        let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        process::waitid(WaitId::Pid(pid), only_look)?;
        self.forward(Stream::Out, Some(out), None)?;
        self.forward(Stream::Err, Some(err), Some(errors))?;
        Ok(self.watch(pid))
    }

    fn watch(&self, pid: Pid) -> Child {
        let (sender, ending) = oneshot::channel();
        self.waiting.borrow_mut().insert(pid, sender);
        Child { group: Group(pid), ending }
    }

    fn forward(
        &self,
        stream: Stream,
        pipe: Option<impl Into<OwnedFd>>,
        tail: Option<Tail>,
    ) -> io::Result<()> {
        let Some(pipe) = pipe else { return Ok(()) };
        let _in_forwarder = self.forwarder.enter();
        let pipe = pipe::Receiver::from_owned_fd(pipe.into())?;
        let forwarding = self.forwarding.clone();
        self.forwarder.spawn(async move {
            stream.forward(pipe, tail.as_ref()).await;
            drop(forwarding);
        });
        Ok(())
    }
}

impl Sweeper {
    /// Call this once every [`Children`] has been dropped. Returns when all output has been written.
    pub async fn sweep(mut self) {
        let _ = timeout(OUTPUT_TIME, self.0.recv()).await;
        let kill_all = async {
            // Killing a process makes its children ours, so this takes a round for each level.
            while let children @ [_, ..] = &own_children()[..] {
                for pid in children {
                    let _ = process::kill_process(*pid, Signal::KILL);
                }
                sleep(Duration::from_millis(5)).await;
            }
        };
        if timeout(SWEEP_TIME, kill_all).await.is_ok() {
            self.0.recv().await;
        }
    }
}

fn own_children() -> Vec<Pid> {
    let us = std::process::id().to_string();
    let child = |entry: io::Result<fs::DirEntry>| {
        let folder = entry.ok()?;
        let pid = Pid::from_raw(folder.file_name().to_str()?.parse().ok()?)?;
        // The parent is the second field after the name, which is in brackets and may hold anything.
        let status =
            String::from_utf8_lossy(&fs::read(folder.path().join("stat")).ok()?).into_owned();
        (status.rsplit_once(')')?.1.split_whitespace().nth(1)? == us).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().filter_map(child).collect()
}

/// The signals that ask a job to stop, as they come.
pub fn stop_signals() -> io::Result<mpsc::Receiver<Signal>> {
    let (sender, receiver) = mpsc::channel(8);
    for which in [Signal::INT, Signal::TERM, Signal::HUP] {
        // Under `nohup`, a hang-up is meant to be ignored.
        if which == Signal::HUP && is_ignored(which) {
            continue;
        }
        let mut stream = signal(SignalKind::from_raw(which.as_raw()))?;
        let sender = sender.clone();
        tokio::task::spawn_local(async move {
            while stream.recv().await.is_some() && sender.send(which).await.is_ok() {}
        });
    }
    Ok(receiver)
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
