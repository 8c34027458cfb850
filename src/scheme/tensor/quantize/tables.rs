//! Quantizes to schemes whose table is not the same everywhere. Both start from the usual search.

use nibblesmith_dsl::ir::encoding::Table;
use nibblesmith_dsl::ir::formula::Kind;
use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::tensor::Form;
use nibblesmith_dsl::ir::types::Type;

use super::parameters::Parameters;
use super::sets::{Patterns, Sets};
use super::steered::{Levels, Scales};
use super::{LOCATING_BYTES, SEARCH, store, write};
use crate::scheme::quantize::Estimate;
use crate::scheme::tensor::bound::Bound;
use crate::scheme::tensor::evaluate::{Evaluator, Located};
use crate::scheme::tensor::groups::Groups;
use crate::sys::memory;
use crate::sys::pool::Pool;
use crate::{ErrorKind, Result, bf16, f16};

/// Rounds of Lloyd's algorithm. Each costs a few binary searches, and it has usually settled before.
const ROUNDS: usize = 100;

/// The weights, and what the search needs besides its parameters.
pub(super) struct Search<'a> {
    pub bound: &'a Bound<'a, 'a>,
    pub groups: &'a Groups,
    pub sets: &'a Sets<'a>,
    pub weights: &'a [f32],
    pub importance: Option<&'a [f32]>,
}

/// A weight in the units of its levels, and how much its squared error in those units counts.
type Sample = (f32, f32);

/// The read of a row's level and its format, if the quantizer can write it.
pub(super) fn row_table(bound: &Bound) -> Result<(usize, FloatFormat)> {
    if let Kind::Read(read) = bound.form.level.kind
        && let Type::Float(format) = bound.type_of(read)
        && format != FloatFormat::E4m3
        && bound.form.choice.is_none()
    {
        return Ok((read, format));
    }
    Err(ErrorKind::Unsupported.error(format!(
        "it can be read but not written: the quantizer fits a row's table only if the level is a \
         stored float in the row's only table, such as `lut[n][q]`, and not `{}`",
        bound.declaration.text(&bound.form.level)
    )))
}

/// What the search takes a row's levels to be, until the scales are known.
pub(super) fn even_levels(form: &Form) -> Vec<f32> {
    let count = 1 << form.code_bits();
    let zero = if form.zero.is_some() || form.offset.is_some() { 0 } else { count / 2 };
    (0..count).map(|code| (code - zero) as f32).collect()
}

impl Search<'_> {
    /// Writes the tables or the choices among them. Returns the codes, the patterns of each set, and the tables.
    pub fn run(
        &self,
        parameters: &mut Parameters,
        tensors: &mut [Option<Vec<u8>>],
    ) -> Result<(Vec<u8>, Vec<Patterns>, Levels)> {
        let Self { bound, groups, sets, weights, importance } = *self;
        if let Some(choice) = bound.form.choice {
            let (codes, patterns, chosen) = self.choose_tables(parameters)?;
            memory::require(groups.cells.len(), LOCATING_BYTES, SEARCH)?;
            let table = |row, cell| u32::from(chosen[sets.of(row, cell)]);
            write(bound, choice, &groups.representatives(), table, tensors)?;
            let (levels, count) = (bound.levels(0)?, 1 << bound.form.code_type().width());
            let tables = levels.chunks(count).map(|it| Table::new(it.iter().copied().zip(0..)));
            return Ok((codes, patterns, Levels::BySet(tables.collect(), chosen)));
        }
        let (mut codes, patterns) =
            sets.quantize(bound, parameters, weights, importance, &mut Estimate::default())?;
        let scales = Scales::new([bound.n, bound.k], groups, sets, parameters, &patterns)?;
        let tables = self.fit_row_tables(&scales, &mut codes, tensors)?;
        Ok((codes, patterns, Levels::ByRow(tables)))
    }

    /// Searches with each table, and gives each set the one with the least error. Returns the codes,
    /// and the patterns and the table of each set.
    fn choose_tables(
        &self,
        parameters: &mut Parameters,
    ) -> Result<(Vec<u8>, Vec<Patterns>, Vec<u8>)> {
        let Self { bound, groups, sets, weights, importance } = *self;
        let (levels, (n, k), items) =
            (bound.levels(0)?, (bound.n, bound.k), bound.n * groups.cells.len());
        let cells =
            || (0..n).flat_map(|row| groups.cells.iter().enumerate().map(move |it| (row, it)));
        let (mut codes, mut chosen) =
            (memory::zeroed(n * k, SEARCH)?, memory::zeroed(items, SEARCH)?);
        let mut least = memory::collect((0..items).map(|_| f64::INFINITY), SEARCH)?;
        let mut patterns = memory::collect((0..items).map(|_| [0; 3]), SEARCH)?;
        for (number, levels) in levels.chunks(1 << bound.form.code_type().width()).enumerate() {
            parameters.levels = Table::new(levels.iter().copied().zip(0..));
            let (own_codes, own) =
                sets.quantize(bound, parameters, weights, importance, &mut Estimate::default())?;
            let scales = Scales::new([n, k], groups, sets, parameters, &own)?;
            let mut errors = memory::collect((0..items).map(|_| 0.0), SEARCH)?;
            for (row, (cell, columns)) in cells() {
                let [scale, offset] = scales.line(row, columns[0] as usize);
                for column in columns.iter().map(|&column| column as usize) {
                    let at = row * k + column;
                    let miss = f64::from(
                        scale * levels[usize::from(own_codes[at])] + offset - weights[at],
                    );
                    errors[sets.of(row, cell)] +=
                        miss * miss * f64::from(self.importance_of(column));
                }
            }
            for (row, (cell, columns)) in cells() {
                let set = sets.of(row, cell);
                if number == 0 || errors[set] < least[set] || chosen[set] == number as u8 {
                    (least[set], patterns[set], chosen[set]) =
                        (errors[set], own[set], number as u8);
                    columns.iter().for_each(|&it| {
                        codes[row * k + it as usize] = own_codes[row * k + it as usize]
                    });
                }
            }
        }
        Ok((codes, patterns, chosen))
    }

    /// Fits each row's table to its weights under `scales`, writes it, and sets the row's `codes`.
    fn fit_row_tables(
        &self,
        scales: &Scales,
        codes: &mut [u8],
        tensors: &mut [Option<Vec<u8>>],
    ) -> Result<Vec<Table>> {
        let (bound, (read, format)) = (self.bound, row_table(self.bound)?);
        let (k, count) = (bound.k, 1 << bound.form.code_bits());
        let mut tables: Vec<u32> = memory::zeroed(bound.n * count, SEARCH)?;
        memory::require(k, Pool::global().threads() * 64, SEARCH)?;
        let panels = codes.chunks_mut(PANEL * k).zip(tables.chunks_mut(PANEL * count));
        let panels = memory::collect(panels.map(std::sync::Mutex::new), SEARCH)?;
        Pool::global().for_each(panels.len(), &|_, panel| {
            let (codes, tables) = &mut *panels[panel].lock().expect("each panel is taken once");
            for (row, (codes, table)) in
                (panel * PANEL..).zip(codes.chunks_mut(k).zip(tables.chunks_mut(count)))
            {
                self.fit_row(scales, row, format, codes, table);
            }
        });
        drop(panels);

        let (patterns, columns) = (bound.code_patterns(), vec![0; count]);
        for (row, table) in tables.chunks(count).enumerate() {
            let evaluator =
                Evaluator::new(bound, row..row + 1, &columns).assuming(bound.form.code, &patterns);
            for Located { member, at, width, to } in evaluator.locate(read)? {
                let bytes = tensors[member].as_mut().expect("what is chosen has a blank tensor");
                for (at, level) in evaluator.full(at)?.into_iter().zip(table) {
                    store(bytes, at as usize, width, u64::from(level >> to));
                }
            }
        }
        let table = |row: &[u32]| Table::new(row.iter().map(|it| format.value(*it)).zip(0..));
        memory::collect(tables.chunks(count).map(table), SEARCH)
    }

    fn fit_row(
        &self,
        scales: &Scales,
        row: usize,
        format: FloatFormat,
        codes: &mut [u8],
        table: &mut [u32],
    ) {
        let samples = Vec::from_iter((0..codes.len()).map(|column| {
            let [scale, offset] = scales.line(row, column);
            let level = (self.weights[row * codes.len() + column] - offset) / scale;
            if level.is_finite() {
                (level, scale * scale * self.importance_of(column))
            } else {
                (0.0, 0.0)
            }
        }));
        let mut levels = lloyd(samples.clone(), table.len());
        for (level, pattern) in levels.iter_mut().zip(table) {
            *pattern = match format {
                FloatFormat::F16 => {
                    f16::from_f32(level.clamp(f16::MIN.into(), f16::MAX.into())).to_bits().into()
                }
                FloatFormat::Bf16 => {
                    bf16::from_f32(level.clamp(bf16::MIN.into(), bf16::MAX.into())).to_bits().into()
                }
                _ => level.to_bits(),
            };
            *level = format.value(*pattern);
        }
        let borders = borders(&levels);
        for (code, (level, _)) in codes.iter_mut().zip(samples) {
            *code = borders.partition_point(|&border| border < level) as u8;
        }
    }

    /// Columns without importance count a little, so that a row of only those still gets a fit.
    fn importance_of(&self, column: usize) -> f32 {
        self.importance.map_or(1.0, |all| all[column].max(1e-20))
    }
}

fn borders(levels: &[f32]) -> Vec<f32> {
    levels.array_windows().map(|[low, high]| low.midpoint(*high)).collect()
}

/// `count` rising levels with a small weighted squared error. They start evenly spread, as the
/// search had them, and no round makes the error greater.
fn lloyd(mut samples: Vec<Sample>, count: usize) -> Vec<f32> {
    samples.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let mut sums = vec![[0.0; 2]];
    for (index, &(level, weight)) in samples.iter().enumerate() {
        let ([weights, moments], weight) = (sums[index], f64::from(weight));
        sums.push([weights + weight, moments + weight * f64::from(level)]);
    }
    let [low, high] = [samples[0].0, samples[samples.len() - 1].0].map(f64::from);
    let spread = |at: usize| (low + (high - low) * at as f64 / (count - 1) as f64) as f32;
    let (mut levels, mut ends) = (Vec::from_iter((0..count).map(spread)), Vec::new());
    for _ in 0..ROUNDS {
        let end = |border: f32| samples.partition_point(|sample| sample.0 <= border);
        let before = std::mem::replace(&mut ends, vec![0]);
        ends.extend(borders(&levels).into_iter().map(end).chain([samples.len()]));
        if ends == before {
            break;
        }
        let (mut idle, mut worst) = (None, (0.0, 0.0));
        for (index, (level, &[first, end])) in
            levels.iter_mut().zip(ends.array_windows()).enumerate()
        {
            let [weights, moments] = [0, 1].map(|at| sums[end][at] - sums[first][at]);
            if weights > 0.0 {
                // A difference of long sums may be inexact, but the levels must keep their order.
                *level = ((moments / weights) as f32).max(samples[first].0).min(samples[end - 1].0);
                for (value, weight) in [samples[first], samples[end - 1]] {
                    let error = f64::from(weight) * f64::from(value - *level).powi(2);
                    worst = if error > worst.0 { (error, value) } else { worst };
                }
            } else {
                idle = Some(index);
            }
        }
        // A level that no sample takes goes where it is missed.
        if let Some(idle) = idle.filter(|_| worst.0 > 0.0) {
            levels[idle] = worst.1;
            levels.sort_unstable_by(f32::total_cmp);
        }
    }
    levels
}
