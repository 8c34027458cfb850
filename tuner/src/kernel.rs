//! The kernels that a command works on: a crate's, the built-in ones, or a file's.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::same_name;
use nibblesmith_dsl::scheme::Scheme;
use nibblesmith_dsl::signature::{Mode, Signature};
use nibblesmith_dsl::space::{Space, Tiling};
use nibblesmith_dsl::variant::Isa;
use syn::punctuated::Punctuated;

use crate::builtin::{self, Format};
use crate::cli::{Activations, Backend, Selection, WrongUsage, distinct};
use crate::gpu::design::UNUSUAL;
use crate::project::{Project, Workspace};
use crate::suggest::did_you_mean;
use crate::{console, discover};

#[derive(Clone)]
pub struct Kernel {
    pub scheme: String,
    pub signature: Signature,
    pub lock_path: PathBuf,
    tiling: Tiling,
    /// The structs that derive it. Those that are alike in all else are tuned once.
    structs: Vec<String>,
}

impl Kernel {
    #[cfg(test)]
    pub fn of_format(name: &str, mode: Mode) -> Self {
        Self {
            scheme: name.into(),
            signature: Signature::new(builtin::format(name).unwrap().numerics(), mode).unwrap(),
            lock_path: PathBuf::new(),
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

    /// Whether nothing narrows the choice of schemes.
    pub fn is_open(&self) -> bool {
        self.selection.schemes.is_empty() && self.derived.is_empty()
    }

    /// Every built-in format, and numerics that only a user's scheme would have.
    pub fn everything(&self) -> Result<Vec<Kernel>> {
        let mut signatures = Vec::new();
        for format in builtin::FORMATS {
            let modes = [Mode::I8 { group: format.numerics().block }, Mode::F32];
            let allowed =
                modes.into_iter().filter_map(|mode| Signature::new(format.numerics(), mode).ok());
            signatures.extend(allowed.map(|signature| (format.name, signature)));
        }
        for (name, numerics, modes) in UNUSUAL {
            for mode in modes {
                signatures.push((
                    name,
                    format!("{numerics} activations={mode}").parse().map_err(Error::msg)?,
                ));
            }
        }
        let kernels =
            signatures.into_iter().map(|(name, signature)| self.underived(name, signature));
        Ok(kernels.filter(|kernel| self.has_asked_mode(kernel)).collect())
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
            for format in builtin::FORMATS.iter().filter(|format| format.is_common()) {
                kernels.extend(self.of_scheme(format.name, &format.numerics(), modes)?);
            }
        } else {
            kernels = self.of_crate(|_| true);
            let complaint = if self.derived.iter().any(|found| self.has_backend(found)) {
                "no kernel of this crate has those activations".into()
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

    /// The kernel that a program here would use for weights in `format`.
    pub fn for_format(&self, format: &Format) -> Result<Kernel> {
        let numerics = format.numerics();
        let mut kernels = merged(self.of_crate(|found| *found.signature.numerics() == numerics));
        kernels.extend(self.of_scheme(format.name, &numerics, Modes::Fastest)?);
        Ok(kernels.swap_remove(0))
    }

    fn named(&self, name: &str, modes: Modes) -> Result<Vec<Kernel>> {
        if is_file(name) {
            let schemes =
                read_schemes(name.as_ref()).with_context(|| format!("cannot use {name}"))?;
            let kernels = schemes
                .iter()
                .map(|scheme| self.of_scheme(scheme.name(), scheme.numerics(), modes));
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
        if let Some(format) = builtin::format(name) {
            return self.of_scheme(format.name, &format.numerics(), modes);
        }
        if let Some(in_other_mode) = self.derived.iter().find(|found| is_named(found)) {
            return self.of_scheme(
                &in_other_mode.scheme,
                in_other_mode.signature.numerics(),
                modes,
            );
        }
        let derived = self.derived.iter().map(|found| found.scheme.as_str());
        let known = distinct(builtin::FORMATS.iter().map(|format| format.name).chain(derived));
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
            // It concerns only the CPU, so kernels that differ in nothing else are one on a GPU.
            tiling: if self.selection.backend == Backend::Cpu {
                found.tiling.clone()
            } else {
                Tiling::default()
            },
            structs: vec![found.name.clone()],
        });
        kernels.filter(|kernel| self.has_asked_mode(kernel)).collect()
    }

    fn has_backend(&self, found: &Description) -> bool {
        found.backends.iter().any(|backend| backend == self.selection.backend.name())
    }

    fn has_asked_mode(&self, kernel: &Kernel) -> bool {
        self.selection.activations.is_none_or(|asked| asked == kernel.activations())
    }

    fn of_scheme(&self, name: &str, numerics: &Numerics, modes: Modes) -> Result<Vec<Kernel>> {
        let integer = Signature::new(numerics.clone(), Mode::I8 { group: numerics.block });
        let float = Signature::new(numerics.clone(), Mode::F32).map_err(Error::msg)?;
        let signatures = match (self.selection.activations, integer) {
            (Some(Activations::I8), Err(reason)) => bail!(WrongUsage(format!("{name}: {reason}"))),
            (Some(Activations::F32), _) | (None, Err(_)) => vec![float],
            (None, Ok(integer)) if modes == Modes::All => vec![integer, float],
            (_, Ok(integer)) => vec![integer],
        };
        Ok(signatures.into_iter().map(|signature| self.underived(name, signature)).collect())
    }

    fn underived(&self, name: &str, signature: Signature) -> Kernel {
        Kernel {
            scheme: name.into(),
            signature,
            lock_path: self.project.lock_path(None),
            tiling: Tiling::default(),
            structs: Vec::new(),
        }
    }
}

fn is_file(name: &str) -> bool {
    name.ends_with(".rs")
}

fn merged(kernels: Vec<Kernel>) -> Vec<Kernel> {
    let mut kept: Vec<Kernel> = Vec::new();
    for kernel in kernels {
        let twin = kept.iter_mut().find(|other| {
            (&other.signature, &other.tiling, &other.lock_path)
                == (&kernel.signature, &kernel.tiling, &kernel.lock_path)
        });
        match twin {
            Some(twin) => {
                twin.structs = distinct(twin.structs.drain(..).chain(kernel.structs));
            }
            None => kept.push(kernel),
        }
    }
    kept
}

/// Every struct in a source file that derives `Scheme`.
fn read_schemes(path: &Path) -> Result<Vec<Scheme>> {
    let located = |errors: syn::Error| {
        let lines =
            errors.into_iter().map(|error| format!("line {}: {error}", error.span().start().line));
        anyhow!(lines.collect::<Vec<_>>().join("\n"))
    };
    let mut items = syn::parse_file(&fs::read_to_string(path)?).map_err(located)?.items;
    let mut schemes = Vec::new();
    while let Some(item) = items.pop() {
        match item {
            syn::Item::Mod(syn::ItemMod { content: Some((_, inner)), .. }) => items.extend(inner),
            syn::Item::Struct(item) if item.attrs.iter().any(derives_scheme) => {
                schemes.push(Scheme::parse(&item.into()).map_err(located)?);
            }
            _ => {}
        }
    }
    ensure!(!schemes.is_empty(), "it has no struct with #[derive(Scheme)]");
    schemes.reverse();
    Ok(schemes)
}

fn derives_scheme(attribute: &syn::Attribute) -> bool {
    let list = attribute.parse_args_with(Punctuated::<syn::Path, syn::Token![,]>::parse_terminated);
    let is_scheme =
        |path: &syn::Path| path.segments.last().is_some_and(|last| last.ident == "Scheme");
    attribute.path().is_ident("derive") && list.is_ok_and(|list| list.iter().any(is_scheme))
}
