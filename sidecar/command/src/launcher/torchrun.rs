//! Takes the place of `torchrun`, so that its workers are the pod's ranks.
//!
//! The launcher already does torchrun's job. So if the command is torchrun, and asks for nothing
//! that the job does differently, each rank runs the command that torchrun would give its workers.
//! Otherwise a pod of one rank runs torchrun itself, whose workers then form a job of their own.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{BufRead, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use paceline_protocol::{limits, roster::Assignment};

use super::Launcher;
use crate::output::say;

/// The options that take no value.
const FLAGS: [&str; 5] = ["standalone", "module", "no-python", "run-path", "virtual-local-rank"];
/// The options that decide the ranks' command or number.
const READ: [&str; 6] =
    ["standalone", "module", "no-python", "nnodes", "nproc-per-node", "max-restarts"];
/// The options that only help torchruns to find each other, or to watch their workers.
const NEEDLESS: &str = "rdzv-backend rdzv-endpoint rdzv-id rdzv-conf node-rank master-addr \
    master-port local-addr monitor-interval start-method exit-barrier-timeout";
/// The other options. Like all of them, each can also be set by a `PET_` variable.
const LACKING: &str = "run-path virtual-local-rank role event-log-handler log-dir redirects tee \
    log-line-prefix-template local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters \
    signals-to-handle shutdown-timeout";

fn option_names() -> impl Iterator<Item = &'static str> {
    READ.into_iter().chain(NEEDLESS.split_whitespace()).chain(LACKING.split_whitespace())
}

/// The parts of a job's shape that torchrun has options for.
#[derive(Clone, Copy)]
pub struct Shape {
    pub pods: u32,
    pub ranks_per_pod: u32,
    pub max_restarts: u32,
}

#[derive(Debug)]
pub struct Torchrun {
    /// By their full names. A flag has the value 1.
    options: BTreeMap<String, String>,
    /// What each worker would run. It is empty if the options could not be read to their end.
    pub workers: Vec<OsString>,
}

impl Torchrun {
    /// Returns `None` for any other command.
    pub fn of(command: &[OsString]) -> Option<Self> {
        let (python, arguments) = split_program(command)?;
        let python = env::var_os("PYTHON_EXEC").map_or(python, |chosen| vec![chosen]);
        Some(Self::parse(python, arguments, |name| env::var(name).ok()))
    }

    fn parse(
        python: Vec<OsString>,
        mut arguments: &[OsString],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let from_variable = |name: &str| {
            let value = variable(&format!("PET_{}", name.to_uppercase().replace('-', "_")))?;
            Some((name.to_owned(), value.trim().to_owned()))
        };
        let is_set = |(name, value): &(String, String)| {
            !value.is_empty() && (value != "0" || name == "nproc-per-node")
        };
        let mut options: BTreeMap<_, _> =
            option_names().filter_map(from_variable).filter(is_set).collect();
        while let Some(word) = arguments.first().and_then(|word| word.to_str())
            && word.starts_with('-')
        {
            arguments = &arguments[1..];
            if word == "--" {
                break;
            }
            let (given, attached) =
                word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            let Some(name) = full_name(given) else {
                options.insert(given.trim_start_matches('-').into(), String::new());
                return Self { options, workers: Vec::new() };
            };
            let value = match attached {
                _ if FLAGS.contains(&name) => "1".into(),
                Some(value) => value.into(),
                None => arguments
                    .split_off_first()
                    .map_or_else(Default::default, |v| v.to_string_lossy()),
            };
            options.insert(name.into(), value.trim().into());
        }
        let words: &[&str] = if options.contains_key("module") { &["-u", "-m"] } else { &["-u"] };
        let workers = match arguments {
            [] => Vec::new(),
            _ if options.contains_key("no-python") => arguments.to_vec(),
            _ => python
                .into_iter()
                .chain(words.iter().map(Into::into))
                .chain(arguments.to_vec())
                .collect(),
        };
        Self { options, workers }
    }

    fn number(&self, option: &str) -> Option<u32> {
        self.options.get(option)?.parse().ok()
    }

    /// Raises the settings that are at their defaults to what torchrun was asked for.
    pub fn suggest(&self, shape: Shape) -> Shape {
        let ranks = self.number("nproc-per-node").filter(|ranks| {
            shape.ranks_per_pod == 1 && (1..=limits::RANKS_PER_POD).contains(ranks)
        });
        let restarts = self.number("max-restarts").filter(|_| shape.max_restarts == 0);
        Shape {
            ranks_per_pod: ranks.unwrap_or(shape.ranks_per_pod),
            max_restarts: restarts.unwrap_or(shape.max_restarts),
            ..shape
        }
    }

    /// Says why the workers cannot be the ranks of a job of this shape, if they cannot.
    fn obstacle(&self, Shape { pods, ranks_per_pod, max_restarts }: Shape) -> Option<String> {
        let option = |name| self.options.get(name).map(String::as_str);
        let is_known =
            |name: &str| READ.contains(&name) || NEEDLESS.split_whitespace().any(|n| n == name);
        if let Some(name) = self.options.keys().find(|name| !is_known(name)) {
            return Some(format!("Paceline has nothing like torchrun's option {name:?}"));
        }
        if self.workers.is_empty() {
            return Some("torchrun was given no program".into());
        }
        if option("module").and(option("no-python")).is_some() {
            return Some("torchrun was given both --module and --no-python".into());
        }
        let is_alone =
            option("standalone").is_some() || matches!(option("nnodes"), Some("1" | "1:1"));
        if is_alone && pods > 1 {
            return Some(format!(
                "torchrun was told that it is alone, but the job has {pods} pods"
            ));
        }
        if let Some(restarts) = option("max-restarts")
            && restarts.parse().ok().is_none_or(|restarts: u32| restarts > max_restarts)
        {
            return Some(format!(
                "torchrun's --max-restarts is {restarts:?}, but the job's is {max_restarts}; set maxRestarts"
            ));
        }
        // Only torch can count the devices, so a job that sets no number must not guess.
        let workers = option("nproc-per-node").filter(|workers| match *workers {
            "auto" | "gpu" | "xpu" | "cpu" => ranks_per_pod == 1,
            number => number.parse() != Ok(ranks_per_pod),
        })?;
        Some(format!(
            "torchrun's --nproc-per-node is {workers:?}, but the job's ranks per pod are \
             {ranks_per_pod}; give both the same number"
        ))
    }

    /// As `obstacle`, but one that is fatal is an error. In a pod of several ranks, each would start
    /// a torchrun with all its workers.
    pub fn check(&self, shape: Shape) -> Result<Option<String>, String> {
        match self.obstacle(shape) {
            Some(obstacle) if shape.ranks_per_pod > 1 => Err(obstacle),
            obstacle => Ok(obstacle),
        }
    }
}

/// What the ranks run if the job lets them: the workers' command, or else the command itself.
pub fn unwrapped(command: &[OsString]) -> Vec<OsString> {
    Torchrun::of(command).map_or_else(|| command.to_vec(), |torchrun| torchrun.workers)
}

impl Launcher {
    /// The command of a rank, or why it has none. `announces` says whether to explain a torchrun
    /// that really runs.
    pub(super) fn command_of_rank(
        &self,
        job: &Assignment,
        announces: bool,
    ) -> Result<&[OsString], String> {
        let Some(torchrun) = &self.torchrun else { return Ok(&self.command) };
        let Assignment { ranks_per_pod, max_restarts, world_size, .. } = *job;
        let shape = Shape { pods: world_size / ranks_per_pod, ranks_per_pod, max_restarts };
        let Some(obstacle) = torchrun.check(shape)? else { return Ok(&torchrun.workers) };
        if announces {
            say(format_args!("torchrun's workers are not ranks of this job: {obstacle}"));
        }
        Ok(&self.command)
    }

    /// torchrun gives each of several workers one thread, unless the user has chosen a number.
    pub(super) fn thread_limit(&self, ranks_per_pod: u32) -> Option<(&'static str, OsString)> {
        let name = "OMP_NUM_THREADS";
        let applies = self.torchrun.is_some() && ranks_per_pod > 1 && env::var_os(name).is_none();
        applies.then(|| (name, "1".into()))
    }
}

/// Reads an option as Python's argparse does, which takes any unique start of a name.
fn full_name(given: &str) -> Option<&'static str> {
    let start =
        if given == "-m" { "module".into() } else { given.strip_prefix("--")?.replace('_', "-") };
    let mut matches = option_names().filter(|name| name.starts_with(&start));
    matches.next().filter(|_| matches.next().is_none())
}

/// Returns the Python that would run torchrun, and torchrun's arguments.
fn split_program(command: &[OsString]) -> Option<(Vec<OsString>, &[OsString])> {
    let (program, arguments) = command.split_first()?;
    if Path::new(program).file_name()? == "torchrun" {
        return Some((interpreter(&locate(program)?)?, arguments));
    }
    let arguments = arguments.strip_prefix(&["-u".into()]).unwrap_or(arguments);
    let arguments = arguments.strip_prefix(&["-m".into(), "torch.distributed.run".into()])?;
    is_python(program).then(|| (vec![program.clone()], arguments))
}

fn is_python(program: &OsStr) -> bool {
    Path::new(program).file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"))
}

fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// The Python in a script's first line. Where that would be too long, pip names a shell there, and
/// the environment's Python lies beside the script.
fn interpreter(script: &Path) -> Option<Vec<OsString>> {
    let mut line = String::new();
    BufReader::new(File::open(script).ok()?.take(4096)).read_line(&mut line).ok()?;
    let words: Vec<OsString> =
        line.strip_prefix("#!")?.split_whitespace().map(Into::into).collect();
    match words.iter().position(|word| is_python(word)) {
        Some(at) => Some(vec![words[at].clone()]),
        None => {
            let beside = script.canonicalize().ok()?.with_file_name("python");
            beside.is_file().then(|| vec![beside.into()])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &str, variables: &[(&str, &str)]) -> Torchrun {
        let arguments: Vec<_> = arguments.split_whitespace().map(OsString::from).collect();
        let variable = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.into());
        Torchrun::parse(vec!["py".into()], &arguments, variable)
    }

    const SHAPE: Shape = Shape { pods: 2, ranks_per_pod: 4, max_restarts: 1 };

    #[test]
    fn workers_get_the_command_that_torchrun_would_give_them() {
        let kubeflow = [("PET_NNODES", "2"), ("PET_NPROC_PER_NODE", " 4\r\n"), ("PET_TEE", "0")];
        for (arguments, variables, expected) in [
            ("a.py --nnodes 9 -m", &kubeflow[..], "py -u a.py --nnodes 9 -m"),
            ("--nproc_per_node=4 --nnodes 1:4 --rdzv-id 7 -m a.b c", &[], "py -u -m a.b c"),
            ("--nproc 4 --max_restarts=1 --no-python -- ./a b", &[], "./a b"),
            (
                "--nproc-per-node gpu a",
                &[("PET_NPROC_PER_NODE", "3"), ("PET_MODULE", "1")],
                "py -u -m a",
            ),
        ] {
            let torchrun = parse(arguments, variables);
            assert_eq!(torchrun.obstacle(SHAPE), None, "{arguments}");
            assert_eq!(torchrun.workers.join(" ".as_ref()), expected);
        }
    }

    #[test]
    fn nothing_that_torchrun_was_asked_for_is_dropped() {
        for (arguments, cause) in [
            ("--nproc-per-node 2 a.py", "is \"2\", but the job's ranks per pod are 4"),
            ("--nproc-per-node four a.py", "is \"four\""),
            ("--max-restarts 3 a.py", "is \"3\", but the job's is 1"),
            ("--standalone a.py", "the job has 2 pods"),
            ("--nnodes=1 a.py", "the job has 2 pods"),
            ("--log-dir logs a.py", "option \"log-dir\""),
            ("-t 3 a.py", "option \"t\""),
            ("--n 4 a.py", "option \"n\""),
            ("--help", "option \"help\""),
            ("-m --no-python a", "both"),
            ("--nnodes", "no program"),
        ] {
            let obstacle = parse(arguments, &[]).obstacle(SHAPE).unwrap_or_default();
            assert!(obstacle.contains(cause), "{arguments}: {obstacle}");
        }
        let alone = Shape { ranks_per_pod: 1, ..SHAPE };
        assert!(parse("a.py", &[("PET_NPROC_PER_NODE", "auto")]).obstacle(alone).is_some());
    }
}
