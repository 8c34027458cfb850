//! One quantizer for every tensor scheme. The search is that of block schemes.
//!
//! | stage | module |
//! |---|---|
//! | work out what the formulas leave to choose | `parameters` |
//! | find the weights that share those choices, and make them | `sets` |
//! | let error feedback choose the codes | `steered` |
//! | fit or choose tables, where there are several | `tables` |
//! | or choose the scales and rings of a trellis | `trellis` |
//! | write the bits where the reader would look for them | here |

mod parameters;
mod sets;
mod steered;
mod tables;
mod trellis;

use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::tensor::Declaration;

use super::bound::Bound;
use super::evaluate::{Evaluator, Located};
use super::groups::{EVALUATING_BYTES, Groups, panel_rows};
use super::reader::dequantize;
use super::tensors::Held;
use super::value::Value;
use crate::Result;
use crate::scheme::quantize::{Estimate, Loss, Range, check_importance, peak};
use crate::sys::error::ensure;
use crate::sys::memory;
use parameters::{Parameters, Roles};
use sets::Sets;
use steered::{Levels, Scales, Steer};
pub use steered::{Steps, span};
use tables::Search;

/// A tensor may take this many bytes for each weight. Beyond that, a setting is absurd.
const MAX_BYTES_PER_WEIGHT: usize = 64;

/// About the most memory that it takes to find where a panel's values lie, for each column.
const LOCATING_BYTES: usize = PANEL * EVALUATING_BYTES;

const SEARCH: &str = "the quantizer's search";

/// As [`TensorScheme::quantize_weighted`](super::TensorScheme::quantize_weighted), or without
/// importance. There is one of `settings` for each member.
pub fn quantize(
    declaration: &Declaration,
    settings: &[Value],
    weights: &[f32],
    shape: [usize; 2],
    importance: Option<&[f32]>,
) -> Result<Vec<Held<'static>>> {
    steered(declaration, settings, weights, shape, importance, None)
}

/// Like [`quantize`], but `steer` chooses the codes. Rows must then be whole [spans](span).
pub fn steered(
    declaration: &Declaration,
    settings: &[Value],
    weights: &[f32],
    shape: [usize; 2],
    importance: Option<&[f32]>,
    steer: Option<Steer>,
) -> Result<Vec<Held<'static>>> {
    let name = &declaration.name;
    let (held, estimate) = Bound::new(declaration, settings, shape)
        .and_then(|bound| run(bound, weights, importance, Beyond::Refuse, steer))
        .map_err(|error| error.about(name))?;
    if !estimate.is_harmless() {
        let (values, mut loss) = (Vec::from_iter(held.iter().map(Held::value)), Loss::default());
        loss.measure((weights, 0), dequantize(declaration, &values, shape)?, importance);
        loss.check(name, weights.len())?;
    }
    Ok(held)
}

/// Like [`quantize`], but it takes all finite weights, however much is lost.
pub fn saturate(
    declaration: &Declaration,
    settings: &[Value],
    weights: &[f32],
    shape: [usize; 2],
    importance: Option<&[f32]>,
) -> Result<Vec<Held<'static>>> {
    let held = Bound::new(declaration, settings, shape)
        .and_then(|bound| run(bound, weights, importance, Beyond::Saturate, None));
    held.map(|(held, _)| held).map_err(|error| error.about(&declaration.name))
}

/// What happens to a weight that lies far beyond the scheme's range.
#[derive(PartialEq)]
enum Beyond {
    Refuse,
    Saturate,
}

fn run(
    mut bound: Bound,
    weights: &[f32],
    importance: Option<&[f32]>,
    beyond: Beyond,
    steer: Option<Steer>,
) -> Result<(Vec<Held<'static>>, Estimate)> {
    let (n, k, form, given) = (bound.n, bound.k, bound.form, weights.len());
    ensure!(given == n * k, "a {n} x {k} matrix has {} values, but {given} were given", n * k);
    importance.map(|all| check_importance(all, k)).transpose()?;
    let peak = peak(weights);
    if !peak.is_finite() {
        Range::FINITE.check("the scheme", weights, k, 0)?;
    }
    let roles = Roles::new(&bound)?;
    let mut tensors = blank_tensors(&mut bound, &roles)?;
    let blank = |tensor: &Option<Vec<u8>>| {
        tensor.as_ref().map(|bytes| memory::zeroed(bytes.len(), "a tensor")).transpose()
    };
    let blanks = tensors.iter().map(blank).collect::<Result<Vec<_>>>()?;
    let mut bound: Bound = bound;
    bound.values = with_tensors(&bound.values, &blanks);
    let groups = bound.check()?;

    let mut estimate = Estimate::default();
    if let Some(computed) = form.computed.as_ref().filter(|_| !weights.is_empty()) {
        trellis::quantize(
            &mut bound,
            computed,
            (&groups, &roles),
            (weights, importance),
            steer,
            &mut tensors,
        )?;
        estimate = Estimate::UNKNOWN;
    } else if !weights.is_empty() {
        let mut parameters = Parameters::new(&mut bound, &roles, peak)?;
        let range = parameters.range("the scheme")?;
        if beyond == Beyond::Refuse && !form.has_row_tables && peak > range.limit() {
            range.check("the scheme", weights, k, 0)?;
        }
        let sets = Sets::new(&bound, &groups, &roles)?;
        let search = Search { bound: &bound, groups: &groups, sets: &sets, weights, importance };
        let (mut codes, patterns, levels) = if form.choice.is_some() || form.has_row_tables {
            estimate = Estimate::UNKNOWN;
            search.run(&mut parameters, &mut tensors)?
        } else {
            let (codes, patterns) =
                sets.quantize(&bound, &parameters, weights, importance, &mut estimate)?;
            (codes, patterns, Levels::Same(parameters.levels.clone()))
        };
        if let Some(steer) = steer {
            let scales = Scales::new([n, k], &groups, &sets, &parameters, &patterns)?;
            scales.steer(steer, &sets, &levels, &mut codes)?;
        }
        memory::require(k, LOCATING_BYTES, SEARCH)?;
        let (columns, cells) = ((0..k as u32).collect::<Vec<_>>(), groups.representatives());
        let flip = form.flip();
        let code = |row: usize, column: usize| u32::from(codes[row * k + column]) ^ flip;
        write(&bound, form.code, &columns, code, &mut tensors)?;
        for (role, parameter) in parameters.shared.iter().enumerate() {
            let Some((parameter, read)) = parameter.as_ref().zip(roles.shared[role]) else {
                continue;
            };
            let pattern = |row, cell| patterns[sets.of(row, cell)][role] ^ parameter.flip;
            write(&bound, read, &cells, pattern, &mut tensors)?;
        }
    }
    let held = with_tensors(&bound.values, &tensors).into_iter().map(Held::copied);
    Ok((held.collect::<Result<_>>()?, estimate))
}

/// Zeros for each tensor that the quantizer writes.
fn blank_tensors(bound: &mut Bound, roles: &Roles) -> Result<Vec<Option<Vec<u8>>>> {
    let (n, k, members) = (bound.n, bound.k, &bound.declaration.members);
    let given: Vec<_> = (0..members.len()).filter(|&at| roles.is_given(bound, at)).collect();
    for member in given {
        ensure!(
            n * k == 0 || !bound.bytes(member).is_empty(),
            "`{}` is empty, but the quantizer does not choose it; give it with the settings",
            members[member].name
        );
        if bound.tensors(false).contains(&member) {
            bound.check_length(member, "")?;
        }
    }
    // A listed group beyond this is an error, and not a reason for huge tensors.
    bound.groups =
        Groups::count(bound, true)?.min(if bound.lists_groups() { k } else { usize::MAX });
    let blank = |member: usize| {
        if !matches!(bound.values[member], Value::Tensor(..)) || roles.is_given(bound, member) {
            return Ok(None);
        }
        // A tensor that may be shared stays so, if the one in the settings is.
        let (size, given) = (bound.element(member).width() as usize / 8, bound.bytes(member).len());
        let bytes =
            |shape: &Vec<usize>| shape.iter().fold(size, |all, &one| all.saturating_mul(one));
        let lengths: Vec<usize> = bound.allowed_shapes(member)?.iter().map(bytes).collect();
        let length = if lengths.contains(&given) { given } else { lengths[0] };
        ensure!(
            length / MAX_BYTES_PER_WEIGHT <= (n * k).max(1 << 20),
            TooLarge,
            "`{}` would take {length} bytes for a {n} x {k} matrix",
            members[member].name
        );
        memory::zeroed(length, "a tensor").map(Some)
    };
    (0..members.len()).map(blank).collect()
}

fn with_tensors<'a>(values: &[Value<'a>], tensors: &'a [Option<Vec<u8>>]) -> Vec<Value<'a>> {
    let replaced = values.iter().zip(tensors).map(|pair| match pair {
        (&Value::Tensor(ty, _), Some(bytes)) => Value::Tensor(ty, bytes),
        (&value, _) => value,
    });
    replaced.collect()
}

/// Stores `pattern(row, index)` as the value of `read` at each row and each of `columns`.
fn write(
    bound: &Bound,
    read: usize,
    columns: &[u32],
    pattern: impl Fn(usize, usize) -> u32,
    tensors: &mut [Option<Vec<u8>>],
) -> Result<()> {
    for rows in (0..bound.n.div_ceil(PANEL)).map(|panel| panel_rows(bound, panel)) {
        let evaluator = Evaluator::new(bound, rows.clone(), columns);
        for Located { member, at, width, to } in evaluator.locate(read)? {
            let bytes = tensors[member].as_mut().expect("what is chosen has a blank tensor");
            for (index, places) in evaluator.full(at)?.chunks_exact(rows.len()).enumerate() {
                for (row, &at) in rows.clone().zip(places) {
                    // A negative integer of more than 32 bits has its sign extended.
                    store(
                        bytes,
                        at as usize,
                        width,
                        (i64::from(pattern(row, index) as i32) >> to) as u64,
                    );
                }
            }
        }
    }
    Ok(())
}

fn store(bytes: &mut [u8], at: usize, width: u32, value: u64) {
    let mut mask = u64::MAX >> (64 - width) << (at % 8);
    let mut value = value << (at % 8);
    for byte in &mut bytes[at / 8..(at + width as usize).div_ceil(8)] {
        *byte = *byte & !mask as u8 | (value & mask) as u8;
        (mask, value) = (mask >> 8, value >> 8);
    }
}
