//! The environment that a rank starts with.

use std::{
    env,
    ffi::{OsStr, OsString},
};

use paceline_protocol::{LocalRank, launch, roster::Assignment};

use super::Launcher;

impl Launcher {
    pub(super) fn variables(
        &self,
        assignment: &Assignment,
        local: LocalRank,
        restarts: u32,
        starts: u32,
    ) -> Vec<(&'static str, OsString)> {
        let rank = assignment.first_rank.0 + local.0;
        let pod = assignment.first_rank.0 / assignment.ranks_per_pod;
        let texts = [
            ("PACELINE_LAUNCHED_AS", format!("{rank}/{}", assignment.world_size)),
            // The PyTorch backend sets it, and this job may have been started by a rank of another.
            ("PACELINE_WORLD_OWNER", String::new()),
            ("PACELINE_RESTART_COUNT", restarts.to_string()),
            ("PACELINE_START_COUNT", starts.to_string()),
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", assignment.world_size.to_string()),
            ("LOCAL_RANK", local.to_string()),
            ("LOCAL_WORLD_SIZE", assignment.ranks_per_pod.to_string()),
            ("MASTER_ADDR", assignment.master_address.to_string()),
            ("MASTER_PORT", self.master_port.to_string()),
            ("GROUP_RANK", pod.to_string()),
            ("NODE_RANK", pod.to_string()),
            ("GROUP_WORLD_SIZE", (assignment.world_size / assignment.ranks_per_pod).to_string()),
            ("ROLE_NAME", "default".into()),
            ("ROLE_RANK", rank.to_string()),
            ("ROLE_WORLD_SIZE", assignment.world_size.to_string()),
            // Lightning trusts the other variables only if this one is set. The PyTorch backend
            // knows by its value that no real torchrun has started the process.
            ("TORCHELASTIC_RUN_ID", "paceline".into()),
            ("TORCHELASTIC_RESTART_COUNT", restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", assignment.max_restarts.to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ];
        let texts = texts.into_iter().map(|(name, text)| (name, text.into()));
        let threads = self.thread_limit(assignment.ranks_per_pod);
        texts.chain(self.lasting_variables(local)).chain(threads).collect()
    }

    /// The variables that do not depend on the job's world.
    pub(super) fn lasting_variables(&self, local: LocalRank) -> Vec<(&'static str, OsString)> {
        // Output goes through a pipe, where Python would otherwise hold it back.
        let defaults = self.defaults.iter().chain(&[("PYTHONUNBUFFERED", "1")]);
        let unset = defaults.filter(|(name, _)| env::var_os(name).is_none()).copied();
        let texts = unset.chain(self.torch.replace_gloo.then_some(("PACELINE_REPLACE_GLOO", "1")));
        let socket = ("PACELINE_SOCKET", launch::rank_socket(&self.sockets, local).into());
        let python_path = self.python_path.as_ref().map(|folder| {
            let given = env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
            let folders: Vec<OsString> = given.into_iter().chain([folder.into()]).collect();
            ("PYTHONPATH", folders.join(OsStr::new(":")))
        });
        texts.map(|(name, text)| (name, text.into())).chain([socket]).chain(python_path).collect()
    }
}
