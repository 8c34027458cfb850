//! The default variant against the best of every legal one, on a seeded sample of the cases.

use fastrand::Rng;
use nibblesmith::Context;

use super::compiled::{Kernel, Matrices, space};
use super::layer::{BATCHES, MODELS, Shape};
use super::records::{Series, Side, median};
use super::rounds::{Job, Notes, layers_in_round};
use super::subject::{self, Subject};
use super::{Result, Settings};

pub const FORMATS: usize = 5;
/// Some hundred variants take their turn, so matrices have no more rows than this.
pub const MOST_ROWS: usize = 1024;
/// How many variants go on to alternate with the default. The first time alone would reward luck.
const FINALISTS: usize = 4;
const SEED: u64 = 8;

pub fn sample() -> Vec<Subject> {
    let mut subjects = subject::all();
    subjects.retain(Subject::is_in_ggml);
    Rng::with_seed(SEED).shuffle(&mut subjects);
    subjects.truncate(FORMATS);
    subjects
}

/// Each format of the sample gets every batch size, with a shape and threads that are drawn.
pub fn measure(settings: &Settings) -> Result<Vec<Series>> {
    let (mut rng, mut all) = (Rng::with_seed(SEED), Vec::new());
    for subject in &sample() {
        let (signature, weights) = (subject.signature(subject.activations)?, &subject.weights()?);
        let space = space(&signature, settings.isa);
        let kernels = Kernel::load(&signature, space.tiles(), &space.variants())?;
        for m in BATCHES {
            let model = &MODELS[rng.usize(..MODELS.len())];
            let shape = rng.choice(model.shapes_for(subject.block, m)).ok_or("no shape")?;
            let shapes = vec![Shape { n: shape.n.min(MOST_ROWS), ..shape }];
            let threads = *rng.choice(&settings.thread_counts).ok_or("no threads")?;
            let default = kernels.iter().find(|kernel| kernel.variant == space.default_for(m));
            let job = Job { settings, subject, weights, model, shapes };
            all.extend(search(&job, &kernels, default.ok_or("no default")?, m, threads)?);
        }
    }
    Ok(all)
}

fn search(
    job: &Job,
    kernels: &[Kernel],
    default: &Kernel,
    m: usize,
    threads: usize,
) -> Result<Vec<Series>> {
    let copies = job.subject.copies(&job.shapes, job.settings.weight_bytes);
    let mut matrices = Matrices::new(job.inputs(), default, &job.shapes, copies)?;
    let mut context = Context::with_threads(threads)?;
    matrices.time(&mut context, default, m, 1)?;
    let layers = layers_in_round(matrices.time(&mut context, default, m, 1)?[0], copies);
    let right = matrices.y.clone();
    let mut round = |kernel: &Kernel, series: &mut Series| -> Result<()> {
        series.rounds.push(matrices.time(&mut context, kernel, m, layers)?);
        if matrices.y != right {
            return Err(format!(
                "{} differs from the default for {}",
                kernel.variant, job.subject.name
            )
            .into());
        }
        Ok(())
    };
    let lane = |side, kernel: &Kernel| {
        let notes = Notes { detail: kernel.variant.to_string(), ..Notes::default() };
        (kernel.clone(), job.series(side, m, threads, notes))
    };
    let sort = |lanes: &mut [(Kernel, Series)]| {
        lanes.sort_by(|a, b| median(a.1.times(None)).total_cmp(&median(b.1.times(None))));
    };

    let mut screened = Vec::from_iter(kernels.iter().map(|kernel| lane(Side::Screened, kernel)));
    screened.iter_mut().try_for_each(|(kernel, series)| round(kernel, series))?;
    sort(&mut screened);
    let rivals = screened.iter().filter(|(kernel, _)| kernel.variant != default.variant);
    let mut last = vec![lane(Side::Default, default)];
    last.extend(rivals.take(FINALISTS).map(|(kernel, _)| lane(Side::Best, kernel)));
    for _ in 0..job.settings.rounds + 2 {
        last.iter_mut().try_for_each(|(kernel, series)| round(kernel, series))?;
    }
    // Of the rivals only the fastest is kept.
    sort(&mut last[1..]);
    last.truncate(2);
    Ok(last.into_iter().chain(screened).map(|(_, series)| series).collect())
}
