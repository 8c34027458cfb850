//! Finds the kernels that a command works on: a crate's, the built-in ones, or a file's.

use anyhow::{Context, Result, bail, ensure};
use nibblesmith_dsl::description::Description;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Op, Signature};
use nibblesmith_dsl::lock::Entry;
use nibblesmith_dsl::same_name;

use super::discover::Derived;
use super::note;
use super::project::Project;
use crate::base::console;
use crate::base::lists::distinct;
use crate::base::usage::{WrongUsage, did_you_mean};
use crate::carried;
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Packing, Selection};
use crate::problem::size::Size;
use crate::scheme::{self, Choice, Origin, Scheme, Settings};

/// What `--conv` times if nothing names a scheme.
const CONV_SCHEME: &str = "int8";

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
    derived: Derived,
}

impl<'a> Catalog<'a> {
    /// Leaves out the crate's kernels if `--scheme` names only files, which need no cargo.
    pub fn load(project: &'a Project, selection: &'a Selection) -> Result<Self> {
        let names = &selection.schemes;
        let is_file = |name: &String| Choice::parse(name).is_ok_and(|choice| choice.is_file());
        if !names.is_empty() && names.iter().all(is_file) {
            return Ok(Self { project, selection, derived: Derived::default() });
        }
        Self::load_whole(project, selection)
    }

    /// Always has the crate's kernels, whose sources a new lock file concerns.
    pub fn load_whole(project: &'a Project, selection: &'a Selection) -> Result<Self> {
        let derived = Derived::find(project, &selection.cargo, selection.schemes.is_empty())?;
        let outsiders = derived.kernels.iter().filter(|it| !project.contains(&it.manifest_folder));
        for name in distinct(outsiders.map(|found| &found.name)) {
            console::note(format_args!(
                "note: {name} is derived outside this workspace, so its build does not see this \
                 workspace's lock file; name the file in NIBBLESMITH_LOCK at run time",
            ));
        }
        Ok(Self { project, selection, derived })
    }

    pub fn derived(&self) -> &Derived {
        &self.derived
    }

    /// Whether the run is for each kernel's usual sizes, unless it is for a model.
    pub fn wants_usual_sizes(&self) -> bool {
        !self.selection.has_sizes()
    }

    /// Tells the entries that were tuned for an earlier form of `kernel`. The other formats of its
    /// list, and the other modes of its scheme, have its name too.
    pub fn outdated_entries_of(&self, kernel: &Kernel) -> impl Fn(&Entry) -> bool + use<> {
        let names =
            if kernel.structs.is_empty() { vec![kernel.name()] } else { kernel.structs.clone() };
        let namesakes = self.derived.kernels.iter().filter(|found| names.contains(&found.name));
        let mut current = Vec::from_iter(namesakes.map(|it| it.op.fingerprint(&it.signature)));
        // Of a list's formats, only the start of a fingerprint tells which one an old entry was for.
        let is_list = current.len() > names.len();
        let label = |fingerprint: &str| fingerprint.rsplit_once('_').map(|it| it.0.to_owned());
        let own_label = label(&kernel.fingerprint());
        current.push(kernel.fingerprint());
        if kernel.structs.is_empty() {
            let modes = Activations::ALL.map(|mode| mode.signature(kernel.signature.numerics()));
            let ops = |it: Signature| Op::ALL.map(|op| op.fingerprint(&it));
            current.extend(modes.into_iter().flatten().flat_map(ops));
        }
        move |entry| {
            note::names(entry).any(|name| names.iter().any(|own| own == name))
                && !current.contains(&entry.fingerprint)
                && (!is_list || label(&entry.fingerprint) == own_label)
        }
    }

    pub fn names_schemes(&self) -> bool {
        !self.selection.schemes.is_empty()
    }

    /// Whether nothing narrows the choice of schemes.
    pub fn is_open(&self) -> bool {
        self.selection.schemes.is_empty()
            && self.derived.kernels.is_empty()
            && self.derived.failure.is_none()
    }

    /// The kernels that `--scheme` names, or else the crate's, or else the built-in set.
    pub fn selected(&self, modes: Modes) -> Result<Vec<Kernel>> {
        let mut kernels = Vec::new();
        if !self.names_schemes() {
            self.derived.require()?;
        }
        if self.names_schemes() {
            for name in &self.selection.schemes {
                kernels.extend(self.named(name, modes)?);
            }
        } else if self.derived.kernels.is_empty() {
            if self.project.workspace.is_some() {
                console::note("note: this crate derives no kernels, so the built-in set is used");
            }
            for scheme in carried::COMMON.into_iter().filter_map(Scheme::of_format) {
                kernels.extend(self.of_scheme(&scheme, modes, &[Op::Matmul])?);
            }
            if self.wants(Op::Conv)
                && let Some(scheme) = Choice::parse(CONV_SCHEME)?.built_in()?
            {
                kernels.extend(self.of_scheme(&scheme, modes, &[Op::Conv])?);
            }
        } else {
            kernels = self.of_crate(|_| true, &Settings::new())?;
            let complaint = if self.derived.kernels.iter().any(|found| self.has_backend(found)) {
                "no kernel of this crate has that operation, those activations and that packing"
                    .into()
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

    /// The matmul that a program here would use for weights in `scheme`.
    pub fn for_scheme(&self, scheme: &Scheme) -> Result<Kernel> {
        let serves = |found: &Description| {
            found.op == Op::Matmul && scheme.is_served_by(found.signature.numerics())
        };
        let own = self
            .derived
            .kernels
            .iter()
            .filter(|found| serves(found))
            .filter_map(|it| self.kernel_of(it));
        let mut own = Vec::from_iter(own);
        own.sort_by_key(|kernel| !same_name(&kernel.scheme, &scheme.origin.name));
        let Some(kernel) = merged(own).into_iter().next() else {
            return Ok(self.of_scheme(scheme, Modes::Fastest, &[Op::Matmul])?.swap_remove(0));
        };
        Ok(declared_as(kernel, scheme))
    }

    /// Where to find the kernel's scheme, to quantize with.
    pub fn origin(&self, kernel: &Kernel) -> Result<Origin> {
        if let Some(origin) = &kernel.origin {
            return Ok(origin.clone());
        }
        let Choice { name, settings } = Choice::parse(&kernel.scheme)?;
        let found = self.declaration(name, kernel.signature.numerics(), &settings)?;
        let complaint = || format!("{name} is not declared in this workspace; give its .rs file");
        Ok(found.with_context(complaint)?.origin)
    }

    /// The scheme of a crate's kernel, which tells only its name and numerics.
    fn declaration(
        &self,
        name: &str,
        numerics: &Numerics,
        settings: &Settings,
    ) -> Result<Option<Scheme>> {
        let choice = Choice { name, settings: settings.clone() };
        let mut own = choice.in_folder(&self.project.root).into_iter().flatten();
        match own.find_map(|scheme| scheme.served_by(numerics)) {
            Some(scheme) => Ok(Some(scheme)),
            None => Ok(choice.built_in()?.and_then(|scheme| scheme.served_by(numerics))),
        }
    }

    fn named(&self, text: &str, modes: Modes) -> Result<Vec<Kernel>> {
        let choice = Choice::parse(text)?;
        let name = choice.name;
        // A scheme has no operation of its own, so it convolves only if it is asked to.
        let ops = Op::ALL.into_iter().filter(|&op| op == Op::Matmul || self.is_given_size(op));
        let ops = &Vec::from_iter(ops);
        if choice.is_file() {
            let kernels = choice.in_file()?.into_iter().map(|it| self.of_scheme(&it, modes, ops));
            return Ok(kernels.collect::<Result<Vec<_>>>()?.concat());
        }
        let is_named =
            |found: &Description| same_name(&found.scheme, name) || same_name(&found.name, name);
        let derived = self.of_crate(is_named, &choice.settings)?;
        if !derived.is_empty() {
            return Ok(derived);
        }
        let is_lacking =
            |found: &Description| same_name(&found.name, name) && !self.has_backend(found);
        let complaint =
            format!("{name} does not list {} in its `backends`", self.selection.backend.name());
        ensure!(!self.derived.kernels.iter().any(is_lacking), WrongUsage(complaint));
        if let Some(scheme) = choice.built_in()? {
            return self.of_scheme(&scheme, modes, ops);
        }
        if let Some(other) = self.derived.kernels.iter().find(|found| is_named(found)) {
            let own = Choice { name: &other.scheme, ..choice };
            let scheme = own.in_folder(&self.project.root).pop().transpose()?;
            return match scheme.map_or_else(|| own.built_in(), |scheme| Ok(Some(scheme)))? {
                Some(scheme) => self.of_scheme(&scheme, modes, ops),
                None => {
                    let fastest = (Op::Matmul, Activations::I8);
                    self.of_numerics(&other.scheme, other.signature.numerics(), modes, fastest)
                }
            };
        }
        self.derived.require().with_context(|| format!("`{name}` is not built in"))?;
        let derived = self.derived.kernels.iter().map(|found| found.scheme.clone());
        let known = distinct(scheme::built_in_names().into_iter().chain(derived));
        let hint =
            did_you_mean(name, known.iter().chain(self.derived.kernels.iter().map(|it| &it.name)));
        let known = known.join(", ");
        bail!(WrongUsage(format!(
            "no scheme is named `{name}`; give a .rs file or one of {known}{hint}"
        )))
    }

    /// With `settings`, only the kernels whose scheme has those settings.
    fn of_crate(
        &self,
        wanted: impl Fn(&Description) -> bool,
        settings: &Settings,
    ) -> Result<Vec<Kernel>> {
        let mut kernels = Vec::new();
        for found in self.derived.kernels.iter().filter(|it| wanted(it)) {
            let Some(kernel) = self.kernel_of(found) else { continue };
            // Only a tensor scheme's declaration says how long its groups are.
            let (name, numerics) = (&found.scheme, found.signature.numerics());
            let is_tensors =
                |it: &Description| it.scheme == *name && it.signature.numerics().repeats;
            let is_tensors = self.derived.kernels.iter().any(is_tensors);
            let scheme = is_tensors.then(|| self.declaration(name, numerics, settings));
            match scheme.transpose()?.flatten() {
                Some(scheme) if numerics.repeats => kernels.push(declared_as(kernel, &scheme)),
                // The case that packs its weights decoded is timed as plain floats are.
                Some(scheme) => kernels.push(Kernel {
                    scheme: scheme::label(name, &scheme.origin.settings),
                    ..kernel
                }),
                None => kernels.extend(settings.is_empty().then_some(kernel)),
            }
        }
        Ok(kernels)
    }

    /// A crate's kernel, or `None` if the flags leave it out.
    fn kernel_of(&self, found: &Description) -> Option<Kernel> {
        let lock_path = self.project.lock_path(Some(&found.manifest_folder));
        let mut kernel = Kernel::new(&found.scheme, found.signature.clone(), lock_path);
        (kernel.op, kernel.structs) = (found.op, vec![found.name.clone()]);
        // Tiling concerns only the CPU, so kernels that differ in nothing else are one on a GPU.
        if self.selection.backend.gpu().is_none() {
            kernel.tiling = found.tiling.clone();
        }
        let has_asked_packing = !self.is_wide() || !found.signature.numerics().has_wide_form();
        let is_asked = self.has_backend(found) && self.wants(found.op) && has_asked_packing;
        (is_asked && self.has_asked_mode(&kernel)).then_some(kernel)
    }

    /// Whether kernels of this operation get a size: a given one, or if none is given the usual ones.
    fn wants(&self, op: Op) -> bool {
        let has_usual = op == Op::Matmul || !self.derived.kernels.is_empty();
        self.is_given_size(op) || self.wants_usual_sizes() && has_usual
    }

    fn is_given_size(&self, op: Op) -> bool {
        Size::given(self.selection).iter().any(|size| size.op() == op)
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

    /// The scheme's kernels for those of `ops` that get a size.
    fn of_scheme(&self, scheme: &Scheme, modes: Modes, ops: &[Op]) -> Result<Vec<Kernel>> {
        let (name, mut kernels) = (scheme.origin.label(), Vec::new());
        for &op in ops.iter().filter(|op| self.wants(**op)) {
            let fastest = match op {
                Op::Matmul => Activations::I8,
                Op::Conv if scheme.has_row_scales() => Activations::Quantized,
                Op::Conv => Activations::F32,
            };
            kernels.extend(self.of_numerics(&name, &scheme.numerics, modes, (op, fastest))?);
        }
        for kernel in &mut kernels {
            (kernel.origin, kernel.granule) = (Some(scheme.origin.clone()), scheme.granule());
        }
        Ok(kernels)
    }

    /// Kernels of `op`. Unless `--activations` names a mode, `fastest` is tried first and then `f32`.
    fn of_numerics(
        &self,
        name: &str,
        numerics: &Numerics,
        modes: Modes,
        (op, fastest): (Op, Activations),
    ) -> Result<Vec<Kernel>> {
        if self.is_wide() && numerics.has_wide_form() {
            return self.of_numerics(
                &format!("{name}-wide"),
                &numerics.wide(),
                modes,
                (op, fastest),
            );
        }
        let refusal = |reason| WrongUsage(format!("{name}: {reason}"));
        let signatures: Vec<Signature> = match self.selection.activations {
            Some(asked) => vec![asked.signature(numerics).map_err(refusal)?],
            None => {
                let all = distinct([fastest, Activations::F32]);
                let allowed = all.into_iter().filter_map(|mode| mode.signature(numerics).ok());
                allowed.take(if modes == Modes::All { 2 } else { 1 }).collect()
            }
        };
        if let Some(reason) = signatures.iter().find_map(|it| op.refusal(it.mode())) {
            anyhow::bail!(refusal(reason.into()));
        }
        Ok(signatures.into_iter().map(|it| Kernel { op, ..self.underived(name, it) }).collect())
    }

    fn underived(&self, name: &str, signature: Signature) -> Kernel {
        Kernel::new(name, signature, self.project.lock_path(None))
    }
}

fn declared_as(kernel: Kernel, scheme: &Scheme) -> Kernel {
    Kernel {
        scheme: scheme::label(&kernel.scheme, &scheme.origin.settings),
        origin: Some(scheme.origin.clone()),
        granule: scheme.granule(),
        ..kernel
    }
}

fn merged(kernels: Vec<Kernel>) -> Vec<Kernel> {
    let mut kept: Vec<Kernel> = Vec::new();
    for kernel in kernels {
        match kept.iter_mut().find(|other| other.is_twin_of(&kernel)) {
            Some(twin) => {
                // Plain floats keep their name beside a tensor scheme's decoded case.
                if twin.origin.is_none() && twin.scheme.contains(':') {
                    twin.scheme = kernel.scheme;
                }
                twin.structs = distinct(twin.structs.drain(..).chain(kernel.structs));
            }
            None => kept.push(kernel),
        }
    }
    kept
}
