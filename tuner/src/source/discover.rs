//! Learns a workspace's kernels from their derives, by running `cargo check`. Cargo repeats what
//! the derives of an unchanged crate printed, so it alone decides what is still current.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Error, Result, bail, ensure};
use nibblesmith_dsl::description::{self, Description};

use super::project::{self, Project, Workspace};
use crate::base::console;
use crate::base::usage::WrongUsage;
use crate::problem::selection::CargoFlags;

/// The kernels of a workspace, as far as they are known.
#[derive(Default)]
pub struct Derived {
    pub kernels: Vec<Description>,
    /// Whether other packages, other features or a mended crate could derive more.
    pub may_lack: bool,
    /// Why cargo did not finish, in its own words. Only work that needs the crate fails for it.
    pub failure: Option<String>,
}

impl Derived {
    /// With `is_thorough`, cargo runs even if only a dependency could derive a kernel.
    pub fn find(project: &Project, flags: &CargoFlags, is_thorough: bool) -> Result<Self> {
        let has_flags = !flags.arguments().is_empty();
        let derived = match &project.workspace {
            Some(workspace)
                if !is_thorough && !has_flags && workspace.users_and_others().0.is_empty() =>
            {
                Self::default()
            }
            Some(workspace) => Self::of_workspace(workspace, flags)?,
            None => Self {
                kernels: Vec::new(),
                may_lack: project.sources().is_some(),
                failure: project.failure.clone(),
            },
        };
        if has_flags {
            derived.require()?;
            let complaint = "-p and the flags for features need a Cargo workspace of your own";
            ensure!(project.workspace.is_some(), WrongUsage(complaint.into()));
        }
        if let Some(failure) = &derived.failure {
            let error = failure.lines().rfind(|line| line.starts_with("error")).unwrap_or_default();
            console::note(format_args!(
                "warning: cargo failed, so some kernels of this workspace may be unknown ({error})"
            ));
        }
        Ok(derived)
    }

    /// Fails if cargo did.
    pub fn require(&self) -> Result<()> {
        let Some(failure) = &self.failure else { return Ok(()) };
        bail!("{failure}")
    }

    fn of_workspace(workspace: &Workspace, flags: &CargoFlags) -> Result<Self> {
        let mut arguments = flags.arguments();
        if !flags.packages.is_empty() {
            return Ok(Self { may_lack: true, ..Self::check(workspace, &arguments)? });
        }
        arguments.push("--workspace".into());
        let mut derived = Self::check(workspace, &arguments)?;
        let (users, others) = workspace.users_and_others();
        if derived.failure.is_some() && !others.is_empty() {
            // A broken member that does not use nibblesmith hides no kernel.
            arguments.extend(others.iter().map(|member| format!("--exclude={}", member.name)));
            if !users.is_empty() {
                derived = Self { may_lack: true, ..Self::check(workspace, &arguments)? };
            } else if flags.arguments().is_empty() {
                derived.failure = None;
            }
        }
        derived.may_lack |= users.iter().any(|member| !member.features.is_empty());
        Ok(derived)
    }

    fn check(workspace: &Workspace, arguments: &[String]) -> Result<Self> {
        let mut check = project::cargo();
        check.args(["check", "--all-targets", "--keep-going", "--color=never"]).args(arguments);
        // Apart from the user's builds, which the variable would otherwise invalidate.
        check.arg("--target-dir").arg(workspace.target_directory.join("nibblesmith"));
        // Descriptions hold paths, so a workspace that has moved is described again.
        check.env(description::VARIABLE, &workspace.workspace_root);
        check.env("CARGO_TERM_PROGRESS_WHEN", "never").stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = check.spawn().context("cannot run cargo")?;

        let (mut kernels, mut words) = (Vec::new(), String::new());
        let status = console::status("cargo");
        for line in BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end_matches('\r').to_owned();
            match Description::from_line(&line) {
                Some(description) => kernels.push(description),
                None if is_progress(&line) => status.set_message(line.trim().to_owned()),
                None => words += &(line + "\n"),
            }
        }
        let failure = (!child.wait()?.success()).then(|| {
            format!(
                "`cargo check` failed, so this workspace's kernels are unknown; \
                 -p leaves other members out\n{}",
                words.trim_end()
            )
        });
        let mut kernels = kernels.into_iter().collect::<Result<Vec<_>, _>>().map_err(Error::msg)?;
        // A crate is also checked with its tests. They are compared as text, since a level may be NaN.
        kernels.sort_by_cached_key(ToString::to_string);
        kernels.dedup_by_key(|kernel| kernel.to_string());
        Ok(Self { kernels, may_lack: failure.is_some(), failure })
    }
}

fn is_progress(line: &str) -> bool {
    let verbs = ["Blocking", "Updating", "Downloading", "Downloaded", "Compiling", "Checking"];
    line.split_whitespace().next().is_some_and(|word| verbs.contains(&word))
}
