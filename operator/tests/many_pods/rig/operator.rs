//! The operator's program, as a child process.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::{Child, Command, Stdio},
};

use serde_json::json;

pub struct Operator {
    pub process: Child,
}

impl Operator {
    /// Its ports are fixed, so each test process gives it a loopback address of its own.
    pub fn address() -> Ipv4Addr {
        let [_, a, b, c] = std::process::id().to_be_bytes();
        Ipv4Addr::new(127, 64 + a, b, c)
    }

    pub fn start(api: SocketAddr) -> Self {
        let config = json!({
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "namespace": "default"}}],
            "clusters": [{"name": "mock", "cluster": {"server": format!("http://{api}")}}],
        });
        let path = format!("{}/kubeconfig-{}", env!("CARGO_TARGET_TMPDIR"), api.port());
        fs::write(&path, config.to_string()).expect("a file");
        // Many container runtimes start a process with this soft limit on open files.
        let process = Command::new("/bin/sh")
            .args(["-c", r#"ulimit -Sn 1024 && exec "$0" "$@""#])
            .arg(env!("CARGO_BIN_EXE_paceline-operator"))
            .args(["run", "--name=paceline", "--replica=only", "--log=warn"])
            .args(["--sidecar-image=paceline", "--sidecar-resources={}"])
            .arg(format!("--address={}", Self::address()))
            .env_clear()
            .env("KUBECONFIG", path)
            .stdin(Stdio::null())
            .spawn()
            .expect("the operator starts");
        Self { process }
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.kill();
    }
}
