//! Where a model goes. It is written under another name, and appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nibblesmith::model::internal;
use nibblesmith_schemes::usage::WrongUsage;
use tempfile::TempDir;

use super::safetensors;
use crate::source::Source;

/// The weights within a folder.
const FILE_NAME: &str = "model.safetensors";

pub struct Destination {
    path: PathBuf,
    /// Whether it gets the config and the tokenizer too.
    is_folder: bool,
}

/// Vanishes when dropped, unless it is published.
pub(super) struct Draft<'a> {
    /// Before the folder, since Windows removes no open file.
    file: BufWriter<File>,
    folder: TempDir,
    destination: &'a Destination,
}

impl Destination {
    /// Refuses now what would fail at the end. `inputs` are the other files that the run reads.
    pub fn new(path: &Path, source: &Source, inputs: &[&Path]) -> Result<Self> {
        let (shown, is_gguf) = (path.display(), source.model.gguf().is_some());
        let ends_in =
            |ending: &str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(ending));
        let (own, other) = if is_gguf { ("gguf", "safetensors") } else { ("safetensors", "gguf") };
        let complaint =
            format!("the output has the container of the input, so name it *.{own}, not {shown}");
        ensure!(!ends_in(other) && !ends_in("json"), WrongUsage(complaint));
        let is_folder = !is_gguf && !ends_in(own);
        // The database may not exist yet.
        let is_named =
            inputs.iter().any(|it| std::path::absolute(it).ok() == std::path::absolute(path).ok());
        ensure!(!is_named, WrongUsage(format!("{shown} is an input; name another --out")));
        if let Ok(real) = path.canonicalize() {
            let mut inputs =
                internal::paths(&source.model).into_iter().chain(inputs.iter().copied());
            let is_input = inputs.any(|input| input.canonicalize().is_ok_and(|it| it == real));
            ensure!(!is_input, WrongUsage(format!("{shown} is an input; name another --out")));
            let (is_free, complaint) = match is_folder {
                true => {
                    (real.read_dir().is_ok_and(|mut all| all.next().is_none()), "an empty folder")
                }
                false => (real.is_file(), "a file"),
            };
            ensure!(is_free, WrongUsage(format!("{shown} exists, and is not {complaint}")));
        }
        // A link stays one, and its target is replaced.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let destination = Self { path, is_folder };
        destination.scratch_folder().with_context(|| destination.trouble())?;
        Ok(destination)
    }

    pub(super) fn trouble(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    /// Beside it, since only there is renaming one step.
    fn scratch_folder(&self) -> Result<TempDir> {
        let parent =
            self.path.parent().filter(|it| it.is_dir()).context("its folder does not exist")?;
        Ok(tempfile::Builder::new().prefix(".nibblesmith-draft-").tempdir_in(parent)?)
    }

    pub(super) fn draft(&self, source: &Source) -> Result<Draft<'_>> {
        let start = || {
            let folder = self.scratch_folder()?;
            if self.is_folder {
                safetensors::copy_companions(source, folder.path())?;
            }
            let file = BufWriter::new(File::create(folder.path().join(FILE_NAME))?);
            anyhow::Ok(Draft { file, folder, destination: self })
        };
        start().with_context(|| self.trouble())
    }
}

impl Draft<'_> {
    pub fn publish(self) -> io::Result<()> {
        let Self { file, folder, destination: Destination { path, is_folder } } = self;
        file.into_inner()?.sync_all()?;
        if !is_folder {
            return fs::rename(folder.path().join(FILE_NAME), path);
        }
        // Windows renames nothing onto a folder, however empty.
        let _ = fs::remove_dir(path);
        fs::rename(folder.path(), path)
    }
}

impl Write for Draft<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
