//! Reads what a model's layers saw of a text: our file of Hessians, or llama.cpp's importance matrix.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::gguf::{Gguf, Tensor};
use nibblesmith::model::{Matrix, Model};

use crate::Hessian;

const KEY: &str = "nibblesmith.calibration";
/// What Transformers puts before the names of a checkpoint without a head.
const PREFIXES: [&str; 3] = ["", "transformer.", "model."];

#[derive(Default)]
pub struct Calibration {
    path: PathBuf,
    entries: BTreeMap<String, Entry>,
    /// Neighbours often share a Hessian, and then its factor too.
    last: RefCell<Option<(String, usize, Rc<Hessian>)>>,
}

struct Entry {
    values: Values,
    sensitivity: Option<f32>,
}

enum Values {
    /// `[K]`, `[K, K]` or `[experts, K, K]`.
    Hessian(Tensor),
    /// The mean squares of the inputs, expert by expert.
    Squares(Vec<f32>),
}

impl Calibration {
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            ensure!(path.metadata()?.is_file(), "it is not a file");
            let (mut file, mut start) = (File::open(path)?, [0; 4]);
            if file.read_exact(&mut start).is_err() || &start != b"GGUF" {
                return old_importance(path);
            }
            let file = Gguf::read(file)?;
            match file.value(&format!("{KEY}.names")) {
                Some(_) => hessians(&file),
                None => importance(&file),
            }
        };
        let entries =
            read().with_context(|| format!("cannot use the calibration {}", path.display()))?;
        Ok(Self { path: path.into(), entries, last: RefCell::default() })
    }

    fn entry(&self, name: &str) -> Option<(&String, &Entry)> {
        PREFIXES.iter().find_map(|prefix| self.entries.get_key_value(&format!("{prefix}{name}")))
    }

    pub fn covers(&self, matrix: &Matrix) -> bool {
        self.entry(matrix.name()).is_some()
    }

    /// About the most memory that its Hessian takes, with its factors.
    pub fn memory(&self, matrix: &Matrix) -> u64 {
        let values = self.entry(matrix.name()).map(|(_, entry)| &entry.values);
        let is_full = matches!(values, Some(Values::Hessian(it)) if it.shape().len() > 1);
        if is_full { 16 * (matrix.shape()[1] as u64).pow(2) } else { 0 }
    }

    /// What multiplies the squared errors of its outputs to give a KL divergence.
    pub fn sensitivity(&self, matrix: &Matrix) -> Option<f64> {
        self.entry(matrix.name())?.1.sensitivity.map(f64::from)
    }

    /// Refuses a calibration that was made for another model.
    pub fn check(&self, model: &Model) -> Result<()> {
        let complaint = || format!("{} is the calibration of another model", self.path.display());
        self.compare(model).with_context(complaint)
    }

    fn compare(&self, model: &Model) -> Result<()> {
        let mut matched = HashSet::new();
        for matrix in model.matrices() {
            let Some((name, entry)) = self.entry(matrix.name()) else { continue };
            let ([_, k], experts) = (matrix.shape(), matrix.experts().unwrap_or(1));
            let (fits, shape) = match &entry.values {
                Values::Hessian(it) => ([experts, k, k].ends_with(it.shape()), it.shape().to_vec()),
                Values::Squares(all) => ([k, experts * k].contains(&all.len()), vec![all.len()]),
            };
            ensure!(fits, "{name:?} has {k} inputs, but its statistics have the shape {shape:?}");
            matched.insert(name.as_str());
        }
        if matched.is_empty() {
            let theirs = self.entries.keys().next().map_or("", String::as_str);
            let ours = model.matrices().first().map_or("", Matrix::name);
            bail!("it has names such as {theirs:?}, and none of the model's, such as {ours:?}");
        }
        // The same names in other layers tell of another depth.
        let kind = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
        let kinds = HashSet::<_>::from_iter(matched.iter().map(|name| kind(name)));
        let is_alike =
            |name: &str| PREFIXES.iter().any(|it| kinds.contains(&kind(&format!("{it}{name}"))));
        let is_known = |name: &str| {
            PREFIXES
                .iter()
                .any(|it| name.strip_prefix(it).is_some_and(|it| model.tensor(it).is_some()))
        };
        let is_spare = |name: &&String| {
            kinds.contains(&kind(name)) && !matched.contains(name.as_str()) && !is_known(name)
        };
        if let Some(name) = self.entries.keys().find(is_spare) {
            bail!("the model has no {name:?}");
        }
        // A text leaves out a few layers and experts.
        let is_missed = |it: &&Matrix| {
            !self.covers(it) && is_alike(it.name()) && !it.name().contains(".experts.")
        };
        let missed = Vec::from_iter(model.matrices().iter().filter(is_missed));
        ensure!(
            8 * missed.len() <= matched.len(),
            "it lacks {} of the model's matrices, such as {:?}",
            missed.len(),
            missed[0].name()
        );
        Ok(())
    }

    /// For a model that it was [checked](Self::check) against. Of a matrix that it does not
    /// cover, all inputs count alike.
    pub fn hessian(&self, matrix: &Matrix, expert: usize) -> Result<Rc<Hessian>> {
        let k = matrix.shape()[1];
        let hessian = match self.entry(matrix.name()).map(|(_, entry)| &entry.values) {
            None => Hessian::diagonal(vec![1.0; k]).map(Rc::new),
            Some(Values::Squares(all)) => {
                Hessian::diagonal(all[expert * k % all.len()..][..k].into()).map(Rc::new)
            }
            Some(Values::Hessian(tensor)) => self.read(tensor, expert, k),
        };
        hessian.with_context(|| format!("cannot use the calibration {}", self.path.display()))
    }

    fn read(&self, tensor: &Tensor, expert: usize, k: usize) -> Result<Rc<Hessian>> {
        let expert = if tensor.shape().len() == 3 { expert } else { 0 };
        let last = self.last.take().filter(|last| (&*last.0, last.1) == (tensor.name(), expert));
        let hessian = match last {
            Some((.., hessian)) => hessian,
            None => {
                let rows = if tensor.shape().len() == 1 { 1 } else { k };
                let (mut file, mut bytes) = (File::open(&self.path)?, vec![0; 4 * rows * k]);
                file.seek(SeekFrom::Start(
                    tensor.byte_range().start + (expert * bytes.len()) as u64,
                ))?;
                file.read_exact(&mut bytes)?;
                let values = from_bytes(&bytes);
                Rc::new(if rows == 1 {
                    Hessian::diagonal(values)?
                } else {
                    Hessian::full(values, k)?
                })
            }
        };
        self.last.replace(Some((tensor.name().into(), expert, hessian.clone())));
        Ok(hessian)
    }
}

fn hessians(file: &Gguf) -> Result<BTreeMap<String, Entry>> {
    let names: &[String] = file.get(&format!("{KEY}.names"))?;
    let tensors: &[String] = file.get(&format!("{KEY}.hessians"))?;
    let key = format!("{KEY}.sensitivities");
    let sensitivities: Option<&[f32]> = file.value(&key).map(|_| file.get(&key)).transpose()?;
    ensure!(
        tensors.len() == names.len() && sensitivities.is_none_or(|all| all.len() == names.len()),
        "its lists of names, Hessians and sensitivities differ in length"
    );
    let entry = |(at, name): (usize, &String)| {
        let tensor = file.tensor(&tensors[at]);
        let tensor = tensor.filter(|it| it.type_name() == Some("f32") && !it.shape().is_empty());
        let tensor = tensor.with_context(|| format!("{name:?} has no Hessian of f32"))?;
        let sensitivity = sensitivities.map(|all| all[at]);
        let is_valid = sensitivity.is_none_or(|it| (0.0..f32::INFINITY).contains(&it));
        ensure!(is_valid, "the sensitivity of {name:?} is negative or not finite");
        Ok((name.clone(), Entry { values: Values::Hessian(tensor.clone()), sensitivity }))
    };
    names.iter().enumerate().map(entry).collect()
}

/// Each matrix has the sums of its squared inputs, and how many tokens each expert met.
fn importance(file: &Gguf) -> Result<BTreeMap<String, Entry>> {
    let mut entries = BTreeMap::new();
    for tensor in file.tensors() {
        let Some(name) = tensor.name().strip_suffix(".in_sum2") else { continue };
        let counts = file.tensor(&format!("{name}.counts"));
        let counts = floats(file, counts.with_context(|| format!("{name:?} has no counts"))?)?;
        let mut sums = floats(file, tensor)?;
        let k = sums.len().checked_div(counts.len()).filter(|k| *k > 0);
        let k = k.with_context(|| format!("the sums and counts of {name:?} do not match"))?;
        for (sums, count) in sums.chunks_mut(k).zip(counts) {
            sums.iter_mut().for_each(|sum| *sum /= count.max(1.0));
        }
        entries.insert(name.into(), Entry { values: Values::Squares(sums), sensitivity: None });
    }
    ensure!(
        !entries.is_empty(),
        "it has neither Hessians nor an importance matrix; is it a model?"
    );
    Ok(entries)
}

/// `imatrix.dat`: a count, then each matrix's name, number of calls, and sums over those calls.
fn old_importance(path: &Path) -> Result<BTreeMap<String, Entry>> {
    let mut file = BufReader::new(File::open(path)?);
    // It grows with what is read, whatever length the file claims.
    let mut take = |length: u64| {
        let mut bytes = Vec::new();
        file.by_ref().take(length).read_to_end(&mut bytes).ok()?;
        (bytes.len() as u64 == length).then_some(bytes)
    };
    let number = |bytes: Vec<u8>| Some(u64::from(u32::from_le_bytes(bytes.try_into().ok()?)));
    let mut parse = || {
        let entry = |take: &mut dyn FnMut(u64) -> Option<Vec<u8>>| {
            let length = number(take(4)?).filter(|length| (1..1024).contains(length))?;
            let (name, calls) = (String::from_utf8(take(length)?).ok()?, number(take(4)?)?);
            let count = number(take(4)?).filter(|count| *count > 0)?;
            let sums = from_bytes(&take(4 * count)?).into_iter();
            let means = sums.map(|sum| sum / calls.max(1) as f32).collect();
            Some((name, Entry { values: Values::Squares(means), sensitivity: None }))
        };
        let count = number(take(4)?).filter(|count| *count > 0)?;
        (0..count).map(|_| entry(&mut take)).collect::<Option<_>>()
    };
    parse().context("it is neither GGUF nor a whole importance matrix in llama.cpp's older format")
}

fn floats(file: &Gguf, tensor: &Tensor) -> Result<Vec<f32>> {
    ensure!(tensor.type_name() == Some("f32"), "{:?} is not f32", tensor.name());
    Ok(from_bytes(&file.read_tensor(tensor)?))
}

fn from_bytes(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}
