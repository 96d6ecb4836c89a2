//! Upgrades a connection to the sidecar's socket into a session.
//!
//! The request is written by hand, and httparse reads the response. An HTTP client would not do as
//! well here. hyper's is asynchronous, and this library runs inside the trainer with blocking I/O
//! and no runtime. The handshake must also read a refusal after its write has failed, and must keep
//! the bare socket, to pass memfds over it.
#![allow(unsafe_code)]

use std::{
    io::{self, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use paceline_core::NamedGrouping;
use paceline_io::Shared;
use paceline_protocol::{
    session::{
        CHECK_FINITE_HEADER, GROUPS_HEADER, PATH, PROCESS_HEADER, SESSION_BYTES, TIMEOUT_HEADER,
        VERSION, upgrade_token,
    },
    timeout_from_seconds,
};

const ANSWER_TIME: Duration = Duration::from_secs(60);
const ANSWER_BYTES: usize = 8192;

pub struct Connected {
    pub socket: UnixStream,
    pub memory: Shared,
    pub job: JobSettings,
}

pub struct JobSettings {
    /// The timeout of calls that set none.
    pub timeout: Duration,
    pub groups: Vec<NamedGrouping>,
    pub check_finite: bool,
}

pub fn connect(path: &Path) -> io::Result<Connected> {
    let mut socket = UnixStream::connect(path)?;
    socket.set_read_timeout(Some(ANSWER_TIME))?;
    let token = upgrade_token(VERSION);
    let process = crate::process::describe().to_header();
    let request = format!(
        "GET {PATH} HTTP/1.1\r\nHost: paceline\r\nConnection: upgrade\r\nUpgrade: {token}\r\n\
         {PROCESS_HEADER}: {process}\r\n\r\n"
    );
    // A sidecar that refuses the connection may close it before this write. Its response can still
    // be read, and explains more than the failed write does.
    let sent = socket.write_all(request.as_bytes());
    let job = read_answer(&mut socket)?;
    sent?;
    // SAFETY: only the sidecar gets the memfd. The rings' positions and the notices of copies tell
    // each side when it is its turn to touch which bytes.
    let (memory, memfd) = unsafe { Shared::create(SESSION_BYTES)? };
    paceline_io::socket::pass(&socket, memfd.as_fd())?;
    Ok(Connected { socket, memory, job })
}

fn read_answer(socket: &mut UnixStream) -> io::Result<JobSettings> {
    let mut answer = [0; ANSWER_BYTES];
    let mut filled = 0;
    loop {
        match socket.read(&mut answer[filled..]) {
            Ok(0) => return Err(io::Error::other("it hung up without an answer")),
            Ok(read) => filled += read,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head) =
            response.parse(&answer[..filled]).map_err(io::Error::other)?
        else {
            continue;
        };
        let text = |name: &str| {
            let header =
                response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            str::from_utf8(header.value).ok()
        };
        let number = |name| text(name)?.parse::<f64>().ok();
        if let (Some(101), Some(seconds)) = (response.code, number(TIMEOUT_HEADER)) {
            let groups =
                text(GROUPS_HEADER).unwrap_or_default().split_terminator(',').map(str::parse);
            let groups = groups.collect::<Result<_, _>>().map_err(io::Error::other)?;
            let timeout = timeout_from_seconds(seconds).map_err(io::Error::other)?;
            return Ok(JobSettings {
                timeout,
                groups,
                check_finite: text(CHECK_FINITE_HEADER) == Some("true"),
            });
        }
        if (filled - head) as f64 >= number("content-length").unwrap_or(0.0) {
            let status = response.code.unwrap_or(0);
            let body = String::from_utf8_lossy(&answer[head..filled]);
            return Err(io::Error::other(format!("it answered {status}: {}", body.trim())));
        }
    }
}
