//! Finding the job to look at, and asking it.

use std::{
    env, fs,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, bail, ensure};
use paceline_protocol::{
    LocalRank,
    launch::{POD_FOLDER, rank_socket},
};
use serde::de::DeserializeOwned;

use super::http;

#[derive(clap::Args)]
pub struct Target {
    /// The name of a job on Kubernetes, which is reached through kubectl. If omitted, the job that
    /// runs in this pod or on this machine is used
    #[arg(value_parser = kubernetes_name)]
    pub job: Option<String>,

    /// The job's namespace, if it is not kubectl's current one
    #[arg(short, long, requires = "job", value_parser = kubernetes_name)]
    namespace: Option<String>,

    /// The Unix socket of any rank of the job, to choose among several jobs on this machine
    #[arg(long, env = "PACELINE_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
}

fn kubernetes_name(text: &str) -> Result<String, String> {
    let name = text.trim().rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
    let is_name = name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    is_name.then_some(name).ok_or_else(|| "expected letters, digits, - and .".into())
}

impl Target {
    fn kubectl(&self) -> Command {
        let mut command = Command::new("kubectl");
        command.args(self.namespace.iter().map(|name| format!("--namespace={name}")));
        command
    }

    pub fn kubectl_get(&self, words: &[&str]) -> anyhow::Result<String> {
        let output = self.kubectl().arg("get").args(words).stderr(Stdio::inherit()).output();
        let output = output.context("cannot run kubectl")?;
        ensure!(output.status.success(), "kubectl get {} failed", words[0]);
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The name of the Indexed Job, which a long name of a `CollectiveJob` is shortened to.
    pub fn indexed_job(&self, job: &str) -> anyhow::Result<String> {
        let name = self.kubectl_get(&[
            "collectivejob",
            job,
            "--ignore-not-found",
            "-o=jsonpath={.status.jobName}",
        ])?;
        Ok(if name.is_empty() { job.into() } else { name })
    }

    /// The command that runs a tool in one of the job's pods, or `None` if none is running.
    pub fn in_a_pod(
        &self,
        job: &str,
        words: &[&str],
        terminal: bool,
    ) -> anyhow::Result<Option<Command>> {
        let label = format!("-l=job-name={}", self.indexed_job(job)?);
        let running = "--field-selector=status.phase=Running";
        let columns = r#"-o=jsonpath={range .items[*]}{.metadata.name} {.status.conditions[?(@.type=="Ready")].status} {.metadata.annotations.paceline\.dev/trainer}{"\n"}{end}"#;
        let pods = self.kubectl_get(&["pods", &label, running, columns])?;
        let rows = pods
            .lines()
            .filter_map(|line| <[&str; 3]>::try_from(line.split(' ').collect::<Vec<_>>()).ok());
        Ok(rows.min_by_key(|[_, ready, _]| *ready != "True").map(|[pod, _, trainer]| {
            let mut command = self.kubectl();
            command.args(["exec", pod, "--container", trainer]).args(terminal.then_some("-it"));
            command.args(["--", &format!("{POD_FOLDER}/paceline")]).args(words);
            command
        }))
    }

    /// Runs the tool in a pod, if the job is on Kubernetes.
    pub fn forward(
        &self,
        tool: &str,
        json: bool,
        terminal: bool,
    ) -> anyhow::Result<Option<ExitCode>> {
        let Some(job) = &self.job else { return Ok(None) };
        let words: Vec<_> = [tool].into_iter().chain(json.then_some("--json")).collect();
        let mut command = self.in_a_pod(job, &words, terminal)?.with_context(|| {
            format!("job {job} has no running pod; try `kubectl describe cjob {job}` or `paceline trace {job}`")
        })?;
        Ok(Some(if command.status()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }))
    }

    fn socket(&self) -> anyhow::Result<PathBuf> {
        let alive = |folder: PathBuf| {
            Some(rank_socket(&folder, LocalRank(0)))
                .filter(|path| UnixStream::connect(path).is_ok())
        };
        if let Some(path) = self.socket.clone().or_else(|| alive(POD_FOLDER.into())) {
            return Ok(path);
        }
        // `paceline run` has a folder for each pod, and a sidecar that torch started has one.
        let is_ours = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"paceline-"))
        };
        let jobs = entries(&env::temp_dir()).into_iter().filter(is_ours);
        let first_pod = |job: PathBuf| entries(&job).into_iter().chain([job]).find_map(alive);
        match &jobs.filter_map(first_pod).collect::<Vec<_>>()[..] {
            [] => bail!("no job runs on this machine; name a job on Kubernetes, or give --socket"),
            [only] => Ok(only.clone()),
            several => bail!(
                "several jobs run on this machine; give --socket with one of {}",
                paceline_core::list(several.iter().map(|path| path.display()))
            ),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, route: &str) -> anyhow::Result<T> {
        let path = self.socket()?;
        let (status, body) = http::get(&path, route).with_context(|| {
            format!("the sidecar at {} does not answer; try another pod's", path.display())
        })?;
        ensure!(
            status == hyper::StatusCode::OK,
            "the sidecar answered {}",
            String::from_utf8_lossy(&body).trim()
        );
        Ok(serde_json::from_slice(&body)?)
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
