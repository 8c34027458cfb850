//! Schemes at run time: built in, or declared in a source file or a text.

#![allow(missing_docs, reason = "only this workspace uses it")]

mod blocks;
pub mod builtin;
mod items;
mod memory;
pub mod rustc;
pub mod source;
mod tables;
mod tensors;
pub mod travel;
pub mod usage;
mod weights;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nibblesmith_dsl::front::block as front_end;
use nibblesmith_dsl::front::tensor::{is_tensor_scheme, parse_tensors_in};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{Map, Numerics};
use nibblesmith_dsl::ir::tensor::BLOCK;
use nibblesmith_dsl::same_name;
use serde::{Deserialize, Serialize};

pub use self::blocks::Blocks;
use self::source::{Declaration, located};
pub use self::tensors::Tensors;
pub use self::weights::Weights;
use crate::usage::WrongUsage;

/// The row length at which a scheme is described.
pub const USUAL_K: usize = 4096;
/// Rows that are whole words of codes of any width.
const SAMPLE_ROWS: usize = 32;
/// Formats that people know by the name of their table.
const ALIASES: [(&str, &str); 2] =
    [("nf4", "bnb4:group=64,quant_map=nf4"), ("fp4", "bnb4:group=64,quant_map=fp4")];

/// The values of a tensor scheme's fields, as text.
pub type Settings = BTreeMap<String, String>;

/// Enough for any process to find a scheme again.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub name: String,
    /// `None` for a built-in one.
    pub file: Option<OsString>,
    pub settings: Settings,
    /// Its declaration, if that came as data.
    pub text: Option<String>,
}

pub struct Scheme {
    pub origin: Origin,
    pub numerics: Numerics,
    pub kind: Kind,
}

pub enum Kind {
    Blocks(Blocks),
    Tensors(Tensors),
}

/// What `--scheme` gives: a name or a file, then perhaps `:KEY=VALUE,KEY=VALUE`.
pub struct Choice<'a> {
    pub name: &'a str,
    pub settings: Settings,
}

impl<'a> Choice<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let alias = ALIASES.iter().find(|(alias, _)| same_name(alias, text));
        let text = alias.map_or(text, |(_, meaning)| meaning);
        // A Windows path has a colon too.
        let split = text.rsplit_once(':').filter(|_| !text.ends_with(".rs"));
        let Some((name, list)) = split else {
            return Ok(Self { name: text, settings: Settings::new() });
        };
        let setting = |item: &str| {
            let complaint =
                || WrongUsage(format!("`{item}` is no setting; write gptq:width=4,group=128"));
            let (key, value) = item.split_once('=').with_context(complaint)?;
            Ok((key.trim().to_lowercase().replace('-', "_"), value.trim().to_lowercase()))
        };
        Ok(Self { name, settings: list.split(',').map(setting).collect::<Result<_>>()? })
    }

    pub fn is_file(&self) -> bool {
        self.name.ends_with(".rs")
    }

    /// The schemes that the chosen file declares.
    pub fn in_file(&self) -> Result<Vec<Scheme>> {
        let path = Path::new(self.name);
        let open = |found: &Declaration| Scheme::declared(found, Some(path), &self.settings);
        let all = source::in_file(path).and_then(|all| all.iter().map(open).collect());
        all.with_context(|| format!("cannot use {}", self.name))
    }

    /// The schemes of the chosen name that the sources in `folder` declare.
    pub fn in_folder(&self, folder: &Path) -> Vec<Result<Scheme>> {
        let open = |file: PathBuf| {
            let origin = self.origin(Some(file.clone().into()));
            origin.open().with_context(|| format!("cannot use {}", file.display()))
        };
        source::files_declaring(folder, self.name).into_iter().map(open).collect()
    }

    pub fn built_in(&self) -> Result<Option<Scheme>> {
        let is_known = builtin::format(self.name).is_some()
            || source::named(source::built_in(), self.name).is_ok();
        is_known.then(|| self.origin(None).open()).transpose()
    }

    fn origin(&self, file: Option<OsString>) -> Origin {
        Origin { name: self.name.into(), file, settings: self.settings.clone(), text: None }
    }
}

pub fn built_in_names() -> Vec<String> {
    let tensors = source::built_in().into_iter().filter(|found| is_tensor_scheme(&found.input));
    let blocks = builtin::FORMATS.iter().map(|format| format.name.to_owned());
    blocks.chain(tensors.map(|found| found.name.to_lowercase())).collect()
}

/// What the length of a row must be a multiple of, if nothing else is known of the scheme.
pub fn granule(numerics: &Numerics) -> usize {
    if numerics.repeats || matches!(numerics.map, Map::Plain(_)) { 1 } else { numerics.block }
}

impl Origin {
    pub fn open(&self) -> Result<Scheme> {
        if let Some(text) = &self.text {
            return Scheme::from_text(text, &self.settings);
        }
        match builtin::format(&self.name).filter(|_| self.file.is_none()) {
            Some(format) => {
                let origin = Self { name: format.name.into(), ..self.clone() };
                Scheme::of_blocks(origin, Blocks::Compiled(format))
            }
            None => {
                let file = self.file.as_ref().map(Path::new);
                Scheme::declared(&self.declaration()?, file, &self.settings)
            }
        }
    }

    pub fn declaration(&self) -> Result<Declaration> {
        let all = match (&self.text, &self.file) {
            (Some(text), _) => source::in_text(text)?,
            (_, None) => source::built_in(),
            (_, Some(file)) => source::in_file(file.as_ref())?,
        };
        source::named(all, &self.name)
    }

    /// As `--scheme` would give it.
    pub fn label(&self) -> String {
        label(&self.name, &self.settings)
    }
}

pub fn label(name: &str, settings: &Settings) -> String {
    let list = Vec::from_iter(settings.iter().map(|(key, value)| format!("{key}={value}")));
    if list.is_empty() { name.into() } else { format!("{name}:{}", list.join(",")) }
}

impl Scheme {
    /// The block scheme of this name.
    pub fn of_format(name: &str) -> Option<Self> {
        let format = builtin::format(name)?;
        Origin { name: format.name.into(), file: None, settings: Settings::new(), text: None }
            .open()
            .ok()
    }

    fn declared(found: &Declaration, file: Option<&Path>, settings: &Settings) -> Result<Self> {
        let name = if file.is_some() { found.name.clone() } else { found.name.to_lowercase() };
        let origin =
            Origin { name, file: file.map(Into::into), settings: settings.clone(), text: None };
        Self::parse(found, origin)
    }

    /// The one scheme that `text` declares. The text is data, and so may include no file.
    pub fn from_text(text: &str, settings: &Settings) -> Result<Self> {
        let found = &source::alone_in_text(text)?;
        let name = found.name.clone();
        Self::parse(
            found,
            Origin { name, file: None, settings: settings.clone(), text: Some(text.into()) },
        )
    }

    fn parse(found: &Declaration, origin: Origin) -> Result<Self> {
        let folder = origin.file.as_ref().map(|file| source::crate_folder(file.as_ref()));
        let folder = folder.transpose()?;
        if is_tensor_scheme(&found.input) {
            let declaration = parse_tensors_in(&found.input, folder.as_deref()).map_err(located)?;
            let tensors = Tensors::new(declaration.into(), &origin.settings)?;
            return Self::of_tensors(origin, tensors);
        }
        let scheme = front_end::Scheme::parse_in(&found.input, folder.as_deref());
        let scheme = scheme.map_err(located)?;
        Self::of_blocks(origin, Blocks::Interpreted(scheme.into()))
    }

    fn of_blocks(origin: Origin, blocks: Blocks) -> Result<Self> {
        let complaint = format!("{} is a block scheme, which has no settings", origin.name);
        ensure!(origin.settings.is_empty(), WrongUsage(complaint));
        Ok(Self { origin, numerics: blocks.numerics(), kind: Kind::Blocks(blocks) })
    }

    fn of_tensors(origin: Origin, tensors: Tensors) -> Result<Self> {
        let numerics = tensors.sample([SAMPLE_ROWS, USUAL_K])?.numerics;
        Ok(Self { origin, numerics, kind: Kind::Tensors(tensors) })
    }

    /// The same scheme, with the settings that a kernel of `numerics` serves, if there are any.
    /// They are spelt out even where they are the defaults, since they name the kernel.
    pub fn served_by(self, numerics: &Numerics) -> Option<Self> {
        let spelt_out = || {
            let Kind::Tensors(tensors) = &self.kind else { return None };
            let cases = tensors.declaration.cases.iter();
            cases.filter(|case| case.numerics.is_same(numerics)).find_map(|case| {
                let settings = tensors.settings_of(case, &self.origin.settings);
                let other = Tensors::new(tensors.declaration.clone(), &settings).ok()?;
                let origin = Origin { settings, ..self.origin.clone() };
                Self::of_tensors(origin, other).ok().filter(|other| other.is_served_by(numerics))
            })
        };
        spelt_out().or_else(|| self.is_served_by(numerics).then_some(self))
    }

    /// In either packing.
    pub fn is_served_by(&self, numerics: &Numerics) -> bool {
        numerics.is_same(&self.numerics) || *numerics == self.numerics.wide()
    }

    /// What the length of a row must be a multiple of.
    pub fn granule(&self) -> usize {
        match &self.kind {
            Kind::Tensors(tensors) if tensors.may_decode() => BLOCK,
            _ => granule(&self.numerics),
        }
    }

    pub fn has_row_scales(&self) -> bool {
        matches!(&self.kind, Kind::Tensors(tensors) if tensors.has_row_scales())
    }

    /// How its weights of this shape are grouped and stored.
    pub fn matrix(&self, shape @ [n, k]: [usize; 2]) -> Result<Matrix> {
        let Kind::Tensors(tensors) = &self.kind else { return Ok(Matrix::new(shape)) };
        let sample = tensors.sample([SAMPLE_ROWS, k])?;
        ensure!(
            sample.numerics.is_same(&self.numerics),
            "with K = {k}, {} needs another kernel than with K = {USUAL_K}",
            self.origin.label()
        );
        Ok(Matrix { n, ..sample.matrix })
    }

    /// Takes all finite values however much is lost, since the loss may be what is measured.
    pub fn quantize(&self, values: &[f32], shape: [usize; 2]) -> Result<Weights> {
        match &self.kind {
            Kind::Blocks(blocks) => blocks.quantize(values, shape),
            Kind::Tensors(tensors) => tensors.quantize(values, shape),
        }
    }
}

#[cfg(test)]
mod tests {
    use nibblesmith_dsl::ir::record::RecordLayout;

    use super::*;

    #[test]
    fn a_text_includes_built_in_tables_and_no_file() {
        let open = |table: &str| {
            let text = format!(
                "#[derive(Scheme)] #[scheme(block = 32, value = d * T[q[i]])]
                 #[table(T: [i8; 16] = include({table:?}))]
                 #[unpack(q: [u4; 32] = |i| bits(qs, 4 * i))]
                 #[repr(C)] struct Mine {{ d: f16, qs: [u8; 16] }}"
            );
            Scheme::from_text(&text, &Settings::new()).map_err(|error| error.to_string())
        };
        assert_eq!(open("iq4_nl").unwrap().origin.name, "Mine");
        let complaint = open("../dsl/tables/iq4_nl.txt").err().unwrap();
        assert!(complaint.starts_with("line 2") && complaint.contains("is a file"), "{complaint}");
    }

    #[test]
    fn derived_fields_of_a_text_are_those_of_the_compiled_scheme() {
        let mut random = fastrand::Rng::with_seed(0);
        let values = Vec::from_iter((0..2 * 512).map(|_| random.f32() - 0.4));
        for name in ["q8_1", "q8_k"] {
            let text = source::named(source::built_in(), name).unwrap().text();
            let both = [Scheme::of_format(name), Scheme::from_text(&text, &Settings::new()).ok()];
            let [compiled, read] = both.map(|scheme| {
                let Kind::Blocks(blocks) = scheme.unwrap().kind else { unreachable!() };
                let mut bytes =
                    blocks.quantizer().unwrap().quantize(&values, [2, 512], None).unwrap();
                blocks.fill_derived(&mut bytes, 512);
                bytes
            });
            assert_eq!(compiled, read, "{name}");
        }
    }

    #[test]
    fn a_built_in_declaration_read_as_source_gives_the_same_records() {
        let (mut random, mut all) = (fastrand::Rng::with_seed(0), source::built_in());
        for format in builtin::FORMATS.iter() {
            let at = all.iter().position(|it| same_name(&it.name, format.name));
            let parsed = front_end::Scheme::parse(&all.swap_remove(at.unwrap()).input).unwrap();
            let length = format.blocks.bytes([1, 256]).unwrap();
            // Without this bit of its exponent, no float is NaN.
            let bytes = Vec::from_iter((0..length).map(|_| random.u8(..) & 0xbf));
            let [a, b] = [Blocks::Compiled(format), Blocks::Interpreted(parsed.into())].map(|it| {
                let mut words = RecordLayout::new(&it.numerics()).storage();
                it.read(&bytes, [1, 256]).unwrap().read(0, 0, 0, &mut words);
                words
            });
            assert!(a == b && a.iter().any(|word| word[0] != 0), "{}", format.name);
        }
    }
}
