//! The kernels that a command works on: a crate's, the built-in ones, or a file's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::same_name;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::space::{Space, Tiling};
use nibblesmith_dsl::variant::Isa;

use crate::cli::{Activations, Backend, Packing, Selection, WrongUsage, distinct};
use crate::gpu::design::UNUSUAL;
use crate::project::{Project, Workspace};
use crate::scheme::{self, Origin, Scheme, is_file};
use crate::suggest::did_you_mean;
use crate::{builtin, console, discover};

#[derive(Clone)]
pub struct Kernel {
    pub scheme: String,
    pub signature: Signature,
    pub lock_path: PathBuf,
    /// Where its scheme is declared. A crate's kernel does not say.
    origin: Option<Origin>,
    tiling: Tiling,
    /// The structs that derive it. Those that are alike in all else are tuned once.
    structs: Vec<String>,
}

impl Kernel {
    #[cfg(test)]
    pub fn of_format(name: &str, mode: nibblesmith_dsl::signature::Mode) -> Self {
        Self {
            scheme: name.into(),
            signature: Signature::new(builtin::format(name).unwrap().numerics(), mode).unwrap(),
            lock_path: PathBuf::new(),
            origin: None,
            tiling: Tiling::default(),
            structs: Vec::new(),
        }
    }

    pub fn space(&self, isa: Isa) -> Space {
        Space::new(&self.signature, isa, &self.tiling)
    }

    pub fn activations(&self) -> Activations {
        Activations::of(self.signature.mode())
    }

    pub fn block(&self) -> usize {
        self.signature.numerics().block
    }

    pub fn struct_names(&self) -> Option<String> {
        (!self.structs.is_empty()).then(|| self.structs.join(", "))
    }

    /// What its user calls it.
    pub fn name(&self) -> String {
        self.struct_names().unwrap_or_else(|| self.scheme.clone())
    }

    /// Its name, with its scheme's if that is another.
    pub fn title(&self) -> String {
        let scheme = &self.scheme;
        self.struct_names().map_or_else(|| scheme.clone(), |name| format!("{name}<{scheme}>"))
    }

    /// Whether tuning one tunes the other.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        (&self.signature, &self.tiling, &self.lock_path)
            == (&other.signature, &other.tiling, &other.lock_path)
    }
}

/// Which modes a scheme gets when `--activations` is absent.
#[derive(Clone, Copy, PartialEq)]
pub enum Modes {
    Fastest,
    All,
}

/// Everything that a name can refer to.
pub struct Catalog<'a> {
    project: &'a Project,
    selection: &'a Selection,
    derived: Vec<Description>,
}

impl<'a> Catalog<'a> {
    /// Leaves out the crate's kernels if `--scheme` names only files, since finding them is slow.
    pub fn load(project: &'a Project, selection: &'a Selection) -> Result<Self> {
        let names = &selection.schemes;
        let only_files = !names.is_empty() && names.iter().all(|name| is_file(name));
        Self::new(project, selection, project.workspace.as_ref().filter(|_| !only_files))
    }

    /// Always has the crate's kernels, whose sources a new lock file concerns.
    pub fn load_whole(project: &'a Project, selection: &'a Selection) -> Result<Self> {
        Self::new(project, selection, project.workspace.as_ref())
    }

    fn new(
        project: &'a Project,
        selection: &'a Selection,
        workspace: Option<&Workspace>,
    ) -> Result<Self> {
        let derived = match workspace {
            Some(workspace)
                if selection.schemes.is_empty() || workspace.depends_on_nibblesmith() =>
            {
                discover::descriptions(workspace)?
            }
            _ => Vec::new(),
        };
        for outsider in derived.iter().filter(|found| !project.contains(&found.manifest_folder)) {
            console::note(format_args!(
                "note: {} is derived outside this workspace, so its build does not see this \
                 workspace's lock file; name the file in NIBBLESMITH_LOCK at run time",
                outsider.name
            ));
        }
        Ok(Self { project, selection, derived })
    }

    /// The files that derive kernels.
    pub fn sources(&self) -> impl Iterator<Item = &Path> {
        self.derived.iter().map(|description| description.source.as_path())
    }

    pub fn names_schemes(&self) -> bool {
        !self.selection.schemes.is_empty()
    }

    /// Whether nothing narrows the choice of schemes.
    pub fn is_open(&self) -> bool {
        self.selection.schemes.is_empty() && self.derived.is_empty()
    }

    /// Every built-in format, and numerics that only a user's scheme would have.
    pub fn everything(&self) -> Result<Vec<Kernel>> {
        let mut kernels = Vec::new();
        for format in builtin::FORMATS.iter() {
            let modes = [Activations::I8, Activations::F32].into_iter();
            let allowed = modes.filter_map(|mode| mode.signature(&format.numerics()).ok());
            kernels.extend(allowed.map(|signature| self.underived(format.name, signature)));
        }
        for (name, numerics, modes) in UNUSUAL {
            for mode in modes {
                let signature = format!("{numerics} activations={mode}").parse();
                kernels.push(self.underived(name, signature.map_err(Error::msg)?));
            }
        }
        Ok(kernels.into_iter().filter(|kernel| self.has_asked_mode(kernel)).collect())
    }

    /// Those that `--scheme` names, or else the crate's, or else the built-in set.
    pub fn selected(&self, modes: Modes) -> Result<Vec<Kernel>> {
        let mut kernels = Vec::new();
        if !self.selection.schemes.is_empty() {
            for name in &self.selection.schemes {
                kernels.extend(self.named(name, modes)?);
            }
        } else if self.derived.is_empty() {
            if self.project.workspace.is_some() {
                console::note("note: this crate derives no kernels, so the built-in set is used");
            }
            for scheme in builtin::COMMON.into_iter().filter_map(Scheme::built_in) {
                kernels.extend(self.of_scheme(&scheme, modes)?);
            }
        } else {
            kernels = self.of_crate(|_| true);
            let complaint = if self.derived.iter().any(|found| self.has_backend(found)) {
                "no kernel of this crate has those activations and that packing".into()
            } else {
                format!(
                    "no kernel of this crate lists {} in its `backends`",
                    self.selection.backend.name()
                )
            };
            ensure!(!kernels.is_empty(), WrongUsage(complaint));
        }
        Ok(merged(kernels))
    }

    /// The kernel that a program here would use for weights in `scheme`.
    pub fn for_scheme(&self, scheme: &Scheme) -> Result<Kernel> {
        let mut kernels = merged(self.of_crate(|found| serves(&found.signature, scheme)));
        if kernels.is_empty() {
            kernels = self.of_scheme(scheme, Modes::Fastest)?;
        }
        Ok(kernels.swap_remove(0))
    }

    /// Where to find the kernel's scheme, to quantize with.
    pub fn origin(&self, kernel: &Kernel) -> Result<Origin> {
        if let Some(origin) = &kernel.origin {
            return Ok(origin.clone());
        }
        let name = &kernel.scheme;
        let own = || Scheme::in_folder(&self.project.root, name).into_iter().flatten();
        let fits = |scheme: &Scheme| serves(&kernel.signature, scheme);
        let found = Scheme::built_in(name).filter(fits).or_else(|| own().find(fits));
        let complaint = || format!("{name} is not declared in this workspace; give its .rs file");
        Ok(found.with_context(complaint)?.origin)
    }

    fn named(&self, name: &str, modes: Modes) -> Result<Vec<Kernel>> {
        if is_file(name) {
            let schemes = Scheme::in_file(name.as_ref())?;
            let kernels = schemes.iter().map(|scheme| self.of_scheme(scheme, modes));
            return Ok(kernels.collect::<Result<Vec<_>>>()?.concat());
        }
        let is_named =
            |found: &Description| same_name(&found.scheme, name) || same_name(&found.name, name);
        let derived = self.of_crate(is_named);
        if !derived.is_empty() {
            return Ok(derived);
        }
        let is_lacking =
            |found: &Description| same_name(&found.name, name) && !self.has_backend(found);
        let complaint =
            format!("{name} does not list {} in its `backends`", self.selection.backend.name());
        ensure!(!self.derived.iter().any(is_lacking), WrongUsage(complaint));
        if let Some(scheme) = Scheme::built_in(name) {
            return self.of_scheme(&scheme, modes);
        }
        if let Some(other) = self.derived.iter().find(|found| is_named(found)) {
            return self.of_numerics(&other.scheme, other.signature.numerics(), modes);
        }
        let derived = self.derived.iter().map(|found| found.scheme.as_str());
        let known = distinct(scheme::built_in_names().into_iter().chain(derived));
        bail!(WrongUsage(format!(
            "no scheme is named `{name}`; give a .rs file or one of {}{}",
            known.join(", "),
            did_you_mean(
                name,
                known.iter().copied().chain(self.derived.iter().map(|found| &*found.name))
            )
        )))
    }

    fn of_crate(&self, wanted: impl Fn(&Description) -> bool) -> Vec<Kernel> {
        let found = self.derived.iter().filter(|found| wanted(found) && self.has_backend(found));
        let kernels = found.map(|found| Kernel {
            scheme: found.scheme.clone(),
            signature: found.signature.clone(),
            lock_path: self.project.lock_path(Some(&found.manifest_folder)),
            origin: None,
            // It concerns only the CPU, so kernels that differ in nothing else are one on a GPU.
            tiling: if self.selection.backend == Backend::Cpu {
                found.tiling.clone()
            } else {
                Tiling::default()
            },
            structs: vec![found.name.clone()],
        });
        let has_asked_packing =
            |kernel: &Kernel| !self.is_wide() || kernel.signature.numerics().books.is_empty();
        kernels.filter(|kernel| self.has_asked_mode(kernel) && has_asked_packing(kernel)).collect()
    }

    fn is_wide(&self) -> bool {
        self.selection.packing == Some(Packing::Wide)
    }

    fn has_backend(&self, found: &Description) -> bool {
        found.backends.iter().any(|backend| backend == self.selection.backend.name())
    }

    fn has_asked_mode(&self, kernel: &Kernel) -> bool {
        self.selection.activations.is_none_or(|asked| asked == kernel.activations())
    }

    fn of_scheme(&self, scheme: &Scheme, modes: Modes) -> Result<Vec<Kernel>> {
        let kernels = self.of_numerics(scheme.name(), &scheme.numerics, modes)?.into_iter();
        Ok(kernels.map(|kernel| Kernel { origin: Some(scheme.origin.clone()), ..kernel }).collect())
    }

    fn of_numerics(&self, name: &str, numerics: &Numerics, modes: Modes) -> Result<Vec<Kernel>> {
        if self.is_wide() && !numerics.books.is_empty() {
            return self.of_numerics(&format!("{name}-wide"), &numerics.wide(), modes);
        }
        let signatures = match self.selection.activations {
            Some(asked) => {
                let refusal = |reason| WrongUsage(format!("{name}: {reason}"));
                vec![asked.signature(numerics).map_err(refusal)?]
            }
            None => {
                let float = Activations::F32.signature(numerics).map_err(Error::msg)?;
                let all = Activations::I8.signature(numerics).into_iter().chain([float]);
                all.take(if modes == Modes::All { 2 } else { 1 }).collect()
            }
        };
        Ok(signatures.into_iter().map(|signature| self.underived(name, signature)).collect())
    }

    fn underived(&self, name: &str, signature: Signature) -> Kernel {
        Kernel {
            scheme: name.into(),
            signature,
            lock_path: self.project.lock_path(None),
            origin: None,
            tiling: Tiling::default(),
            structs: Vec::new(),
        }
    }
}

/// Whether it multiplies by weights in `scheme`, in either packing.
fn serves(signature: &Signature, scheme: &Scheme) -> bool {
    *signature.numerics() == scheme.numerics || *signature.numerics() == scheme.numerics.wide()
}

fn merged(kernels: Vec<Kernel>) -> Vec<Kernel> {
    let mut kept: Vec<Kernel> = Vec::new();
    for kernel in kernels {
        match kept.iter_mut().find(|other| other.is_twin_of(&kernel)) {
            Some(twin) => {
                twin.structs = distinct(twin.structs.drain(..).chain(kernel.structs));
            }
            None => kept.push(kernel),
        }
    }
    kept
}
