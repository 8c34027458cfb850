//! `nibblesmith quantize`.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use nibblesmith::model::Matrix;
use nibblesmith_quantize::calibration::Calibration;
use nibblesmith_quantize::format::{Format, GGML};
use nibblesmith_quantize::output::{self, Destination};
use nibblesmith_quantize::source::{Source, weights};

use super::explain::named;
use crate::base::console;
use crate::base::interrupt::Interrupt;
use crate::base::memory::require_memory;
use crate::base::usage::WrongUsage;
use crate::cli::flags::{MAX_WEIGHT_MIB, Running};
use crate::db::archive::Archive;
use crate::db::store::FILE_NAME;
use crate::problem::selection::Selection;
use crate::scheme::travel;
use crate::show::quantized::Summary;
use crate::source::catalog::Catalog;
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::tune::mix::Study;
use crate::tune::mix::times::Timing;

#[derive(Args)]
#[command(mut_arg("shapes", |it| it.hide(true)), mut_arg("convs", |it| it.hide(true)))]
#[command(mut_arg("schemes", |it| it.help(
    "A format such as q4_k or gptq:group=64, a scheme of this crate, or a .rs file; repeatable for a mix [default: ggml's]"
)))]
#[command(mut_arg("threads", |it| it.help("The threads that a token is timed on [default: all cores]")))]
#[command(group(ArgGroup::new("limit").args(["bits", "time_per_token"]).multiple(true)))]
#[command(group(ArgGroup::new("timing").args(["timed", "time_per_token"]).multiple(true)))]
pub struct Quantize {
    /// A GGUF or safetensors file, or a model's folder
    #[arg(conflicts_with_all = ["shapes", "convs"])]
    model: PathBuf,
    /// The file to write; for safetensors also a folder, which gets the config and the tokenizer too
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Hessians from `python -m nibblesmith calibrate`, or an importance matrix of llama.cpp
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Mix formats, to lose the least within this mean over all weights of the file
    #[arg(long, value_name = "NUMBER", value_parser = bits)]
    bits: Option<f64>,
    /// Mix formats, so that the matmuls of one token take at most this long here, such as 20ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    time_per_token: Option<Duration>,
    /// Time the formats of a mix even without a limit, for the report
    #[arg(long, requires = "limit")]
    timed: bool,
    /// Give each matrix the format that it has in this model
    #[arg(long, value_name = "MODEL", conflicts_with_all = ["schemes", "limit"])]
    like: Option<PathBuf>,
    /// Measure losses and times again that the database already has
    #[arg(long, requires = "limit")]
    fresh: bool,
    /// Time on copies of the weights that fill this many MiB; 0 keeps one copy hot
    /// [default: four times the last-level cache, or a GPU's L2]
    #[arg(long, value_name = "MIB", requires = "timing")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_WEIGHT_MIB))]
    weight_mib: Option<u64>,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub running: Running,
}

pub fn run(arguments: &Quantize) -> Result<()> {
    let Quantize { selection, running, .. } = arguments;
    let (is_mix, project) = (arguments.is_mix(), Project::locate()?);
    let candidates = arguments.candidates(&project)?;
    let source = Source::open(&arguments.model)?;
    let calibration = arguments.calibration(&source)?;
    let declarations =
        candidates.iter().filter_map(|it| it.scheme.origin.file.as_ref().map(Path::new));
    let named = [&arguments.calibration, &arguments.like, &running.db].into_iter().flatten();
    let inputs = Vec::from_iter(named.map(PathBuf::as_path).chain(declarations));
    let destination = Destination::new(&arguments.out, &source, &inputs)?;
    // Left to its first use, the pool would panic where the system refuses a thread its stack.
    rayon::ThreadPoolBuilder::new().build_global().context("cannot start threads")?;
    let interrupt = Interrupt::catch()?;

    let mut mix = None;
    let formats = if is_mix {
        let mut study = Study::new(&source, &candidates)?;
        study.room(arguments.bits)?;
        let database = running
            .db
            .clone()
            .map_or_else(|| project.state_folder().map(|it| it.join(FILE_NAME)), Ok)?;
        let mut archive = Archive::edit(&database)?;
        if arguments.is_timed() {
            let backends = Backend::open_for_timing(selection)?;
            let (backend, threads) = (backends[0], backends[0].threads(&running.threads)?);
            let complaint =
                "a mix is timed with one instruction set, element type and thread count";
            ensure!(backends.len() == 1 && threads.len() == 1, WrongUsage(complaint.into()));
            let timing = Timing {
                project: &project,
                catalog: &Catalog::load(&project, selection)?,
                database: &database,
                backend,
                threads: threads[0],
                weight_mib: arguments.weight_mib.unwrap_or_else(|| backend.uncached_weight_mib()),
                fresh: arguments.fresh,
            };
            study.measure_times(&timing, &mut archive, &interrupt)?;
            // Times alone tell whether the limits can be met, and losses take longer to measure.
            study.choose(arguments.bits, arguments.token_us())?;
        }
        study.measure_losses(&calibration, &mut archive, arguments.fresh, &interrupt)?;
        let (formats, cost) = study.choose(arguments.bits, arguments.token_us())?;
        mix = Some((study, archive, cost));
        formats
    } else if let Some(path) = &arguments.like {
        like(&source, path)?
    } else {
        single(&source, &candidates[0])?
    };

    let bar = console::progress("writing", source.matrices().map(weights).sum());
    let errors = output::write(&source, &formats, &calibration, &destination, &|name, weights| {
        bar.set_message(console::printable(name));
        bar.inc(weights);
        interrupt.check()
    })?;
    drop(bar);
    console::note(format_args!("wrote {}", arguments.out.display()));
    let token_us = mix.as_ref().filter(|_| arguments.is_timed()).map(|it| it.2.microseconds);
    if let Some((study, mut archive, cost)) = mix {
        let name = |path: &Path| {
            let path = std::path::absolute(path).unwrap_or_default();
            console::printable(&path.file_name().unwrap_or_default().to_string_lossy())
        };
        study.record(&mut archive, &name(&arguments.model), &name(&arguments.out), cost)?;
    }
    Summary::new(&source, &formats, &errors, &calibration, token_us).print(running.json)
}

impl Quantize {
    fn is_mix(&self) -> bool {
        self.bits.is_some() || self.time_per_token.is_some()
    }

    fn is_timed(&self) -> bool {
        self.timed || self.time_per_token.is_some()
    }

    fn token_us(&self) -> Option<f64> {
        self.time_per_token.map(|time| time.as_secs_f64() * 1e6)
    }

    fn candidates(&self, project: &Project) -> Result<Vec<Rc<Format>>> {
        let Self { selection, running, .. } = self;
        let says_how_to_time = !(running.threads.is_empty() && selection.isas.is_empty())
            || selection.backend.gpu().is_some()
            || selection.activations.is_some()
            || selection.packing.is_some();
        let complaint = "--threads, --isa, --backend, --activations and --packing say how to time \
                         a mix, and need --time-per-token or --timed";
        ensure!(self.is_timed() || !says_how_to_time, WrongUsage(complaint.into()));
        let mut formats = Vec::new();
        for name in &selection.schemes {
            formats.extend(named(name, project.sources())?.into_iter().map(Format::new));
        }
        if formats.is_empty() && self.is_mix() {
            formats.extend(GGML.map(Format::built_in));
        }
        let complaint = match formats.len() {
            0 => "give a --scheme, or --bits for a mix of ggml's formats".into(),
            count => format!("that is {count} schemes; give one, or --bits to mix them"),
        };
        ensure!(self.is_mix() || self.like.is_some() || formats.len() == 1, WrongUsage(complaint));
        formats.into_iter().collect()
    }

    fn calibration(&self, source: &Source) -> Result<Calibration> {
        let Some(path) = &self.calibration else {
            if self.is_mix() {
                console::note(
                    "note: without --calibration, all weights count alike, and a mix gains little",
                );
            }
            return Ok(Calibration::default());
        };
        let calibration = Calibration::open(path)?;
        calibration.check(&source.model)?;
        let largest = source.matrices().map(|matrix| calibration.memory(matrix)).max();
        require_memory("the largest Hessian", largest.unwrap_or(0))?;
        let uncovered = Vec::from_iter(source.matrices().filter(|it| !calibration.covers(it)));
        if let Some(first) = uncovered.first() {
            console::note(format_args!(
                "note: the calibration has nothing on {} of the matrices, such as {:?}; all their inputs count alike",
                uncovered.len(),
                first.name()
            ));
        }
        Ok(calibration)
    }
}

/// `format` for each matrix, or its fallback.
fn single(source: &Source, format: &Rc<Format>) -> Result<Vec<Rc<Format>>> {
    let formats = source.matrices().map(|it| format.or_fallback(it)).collect::<Result<Vec<_>>>()?;
    let misfits = Vec::from_iter(source.matrices().zip(&formats).filter(|it| !format.fits(it.0)));
    if let Some((matrix, fallback)) = misfits.first() {
        console::note(format_args!(
            "note: the rows of {} of {} matrices are not whole blocks of {}, so they get a fallback: \
             {:?} has K = {}, and gets {}",
            misfits.len(),
            formats.len(),
            format.name(),
            matrix.name(),
            matrix.shape()[1],
            fallback.name()
        ));
    }
    Ok(formats)
}

fn like(source: &Source, path: &Path) -> Result<Vec<Rc<Format>>> {
    let other = travel::open(path)?;
    let format = |matrix: &Matrix| {
        let (name, shape) = (matrix.name(), matrix.shape());
        let twin = other.matrix(name).filter(|twin| twin.shape() == shape);
        let twin =
            twin.with_context(|| format!("it has no matrix {name:?} of the shape {shape:?}"))?;
        Format::new(travel::scheme(twin)?)
    };
    let formats = source.matrices().map(format).collect::<Result<_>>();
    formats.with_context(|| format!("cannot take the formats of {}", path.display()))
}

fn bits(text: &str) -> Result<f64, &'static str> {
    let is_valid = |bits: &f64| *bits > 0.0 && bits.is_finite();
    text.parse().ok().filter(is_valid).ok_or("give a number above zero, such as 4.5")
}
