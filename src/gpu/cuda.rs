//! Plans for CUDA. A source is the rendered template, after constants that are written here.

use std::fmt::Write;

use nibblesmith_dsl::gpu::cuda::{Config, Operands, Tile};
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::{self, Variant};
use nibblesmith_dsl::panel::PANEL;

use super::epilogue::Splice;
use super::kernel::ProgramKey;
use super::matmul::Call;
use super::plan::Program;
use super::{Backend, Binding, Dispatch, Element, Matmul, Plan, Resource, Tensor};
use crate::epilogue::runtime::Extent;
use crate::rows::Geometry;
use crate::{Error, Result};

/// More rows than fit this much scratch are multiplied in batches.
const PREPARED_BYTES: u64 = 64 << 20;

/// The threads of `prepare` and `dequantize`.
const THREADS: u64 = 256;

pub fn matmul(matmul: &Matmul, config: Config, call: &Call) -> Result<Plan> {
    let (layout, tile, n, k) = (&matmul.kernel.layout, config.tile, matmul.n, matmul.places);
    let Geometry { m, x_stride, y_stride } = call.geometry;
    let program = matmul_program(matmul, tile, call)?;
    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if n == 0 {
        return Ok(plan);
    }
    let chunks = k.div_ceil(layout.chunk);
    let (slice_chunks, slices) = config.slices(chunks);
    let row_bytes = chunks as u64
        * (tile.prepared_bytes(layout, call.x.element) / tile.interleaved_rows()) as u64;
    let tile_bytes = (tile.rows * tile.block_panels() * PANEL * size_of::<f32>()) as u64;
    let sums_bytes =
        if slices > 1 { tile.count(1, n) as u64 * slices as u64 * tile_bytes } else { 0 };
    let batch_tiles = PREPARED_BYTES / (row_bytes * tile.rows as u64 + sums_bytes).max(1 << 10);
    let batch = batch_tiles.max(1) as usize * tile.rows;

    for first_row in (0..m).step_by(batch) {
        let rows = batch.min(m - first_row);
        let (padded_rows, tiles) =
            (rows.next_multiple_of(tile.rows) as u64, tile.count(rows, n) as u64);
        // Scratch: prepared activations, each slice's sums, and a count of finished slices a tile.
        let sums_at = (padded_rows * row_bytes).next_multiple_of(256);
        let counts_at = sums_at + padded_rows / tile.rows as u64 * sums_bytes;
        let counts = if slices > 1 { tiles } else { 0 };
        let scratch = Binding::write(Resource::Scratch, (counts_at + 4 * counts).max(16));
        plan.scratch_bytes = plan.scratch_bytes.max(scratch.bytes);

        let vectors = |bytes: u64| bytes / VECTOR_BYTES as u64;
        let sizes = [rows, n, k, first_row, x_stride, y_stride, chunks, slice_chunks];
        let places = [matmul.panel_bytes as u64, sums_at, counts_at].map(vectors);
        let words = sizes.map(|size| size as u64).into_iter().chain(places).chain([counts]);
        let mut parameters = words.map(word).collect::<Result<Vec<u32>>>()?;
        parameters.extend(call.scalars.iter().chain(&matmul.gain));

        let quads = padded_rows * (chunks * layout.chunk / 4) as u64;
        plan.dispatches.push(Dispatch {
            entry: "prepare",
            grid: [word(quads.div_ceil(THREADS).max(1))?, 1, 1],
            threads: THREADS as u32,
            shared_bytes: 0,
            bindings: [Binding::read(Resource::Input(0), call.x.bytes()), scratch]
                .into_iter()
                .chain(matmul.table())
                .collect(),
            parameters: parameters.clone(),
        });
        let mut bindings =
            vec![weights(matmul), scratch, Binding::write(Resource::Output(0), call.y.bytes())];
        let operands = call.tensors.iter().zip(1..);
        bindings.extend(
            operands.map(|(tensor, index)| Binding::read(Resource::Input(index), tensor.bytes())),
        );
        plan.dispatches.push(Dispatch {
            entry: "multiply",
            grid: [word(tiles)?, slices as u32, 1],
            threads: 32 * tile.warps as u32,
            shared_bytes: tile.shared_bytes(layout, call.x.element) as u32,
            bindings,
            parameters,
        });
    }
    Ok(plan)
}

pub fn dequantize(matmul: &Matmul, y: &Tensor<()>, stride: usize) -> Result<Plan> {
    let (kernel, n, k) = (&matmul.kernel, matmul.n, matmul.places);
    let program = kernel.program(
        &ProgramKey::Dequantize {
            backend: Backend::Cuda,
            output: y.element,
            features: matmul.target.features,
            gather: matmul.columns.is_some(),
        },
        || {
            let text = format!(
                "#define DEQUANTIZE 1\n#define OUTPUT {}\n{}#define SCALARS{}\n\n{}",
                name(y.element),
                matrix_constants(matmul),
                gain(matmul),
                kernel.body("cuda")?
            );
            Ok(Program::new(&format!("{}_cuda_dequantize_{}", kernel.fingerprint, y.element), text))
        },
    )?;
    let chunks = k.div_ceil(kernel.layout.chunk);
    // Four threads for each chunk of a row.
    let threads = n.next_multiple_of(PANEL) as u64 * chunks as u64 * 4;
    let dispatch = Dispatch {
        entry: "dequantize",
        grid: [word(threads.div_ceil(THREADS))?, 1, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        bindings: [weights(matmul), Binding::write(Resource::Output(0), y.bytes())]
            .into_iter()
            .chain(matmul.table())
            .collect(),
        parameters: [n, k, stride, chunks, matmul.panel_bytes / VECTOR_BYTES]
            .map(|size| word(size as u64))
            .into_iter()
            .chain(matmul.gain.map(Ok))
            .collect::<Result<_>>()?,
    };
    let dispatches = if threads == 0 { Vec::new() } else { vec![dispatch] };
    Ok(Plan { program, dispatches, scratch_bytes: 0 })
}

fn weights(matmul: &Matmul) -> Binding {
    Binding::read(Resource::Weights(0), (matmul.n.div_ceil(PANEL) * matmul.panel_bytes) as u64)
}

/// The macros for what the matrix decides.
fn matrix_constants(matmul: &Matmul) -> String {
    let sizes = matmul.kernel.layout.constants().into_iter();
    let lines = (sizes.map(|(name, value)| format!("{name} {value}")))
        .chain(matmul.kernel.given_levels().map(|levels| format!("GIVEN_LEVELS {levels}")))
        .chain(matmul.columns.as_ref().map(|_| "GATHER 1".into()));
    lines.map(|line| format!("#define {line}\n")).collect()
}

/// The last member of the parameters.
fn gain(matmul: &Matmul) -> &'static str {
    if matmul.gain.is_some() { " float gain;" } else { "" }
}

fn word(size: u64) -> Result<u32> {
    let too_large = || {
        Error::new(format!(
            "this product needs {size} blocks or vectors, which is beyond CUDA's 2^31 - 1"
        ))
    };
    i32::try_from(size).map(i32::cast_unsigned).map_err(|_| too_large())
}

fn name(element: Element) -> String {
    element.name().to_uppercase()
}

fn matmul_program(matmul: &Matmul, tile: Tile, call: &Call) -> Result<std::sync::Arc<Program>> {
    let (kernel, input, output) = (&matmul.kernel, call.x.element, call.y.element);
    let variant = Variant { input, config: gpu::Config::Cuda(Config { tile, split: 1 }) };
    let (splice, features) = (call.splice.clone(), matmul.target.features);
    let gather = matmul.columns.is_some();
    kernel.program(&ProgramKey::Matmul { variant, output, splice, features, gather }, || {
        let mut constants = vec![
            ("INPUT", name(input)),
            ("OUTPUT", name(output)),
            ("ROWS", tile.rows.to_string()),
            ("PANELS", tile.panels.to_string()),
            ("WARPS", tile.warps.to_string()),
            ("STAGES", tile.stages.to_string()),
            ("PREPARED_BYTES", tile.prepared_bytes(&kernel.layout, input).to_string()),
        ];
        if tile.is_mma() {
            constants.push(("SHARED_BYTES", tile.shared_bytes(&kernel.layout, input).to_string()));
        }
        if tile.is_mma() && !kernel.layout.is_integer() {
            let Operands { element, x_terms, level_terms } = Operands::new(&kernel.layout, input);
            constants.push(("OPERAND", name(element)));
            constants.push(("X_TERMS", x_terms.to_string()));
            constants.push(("LEVEL_TERMS", level_terms.to_string()));
        }
        let mut text: String =
            constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        text += &matrix_constants(matmul);
        text += &epilogue(&call.splice, gain(matmul));
        text += &kernel.body("cuda")?;
        Ok(Program::new(&format!("{}_cuda-{input}_{tile}_{output}", kernel.fingerprint), text))
    })
}

/// The macros that `epilogue.cuh` expects.
fn epilogue(splice: &Splice, gain: &str) -> String {
    let [mut parameters, mut arguments, mut scalars, mut body] = [const { String::new() }; 4];
    let mut line = |text: String| write!(body, " \\\n    {text}").expect("strings grow");
    if splice.reads_output() {
        line("float old_output = load<OUTPUT>(y, m * p.y_stride + n);".into());
    }
    for (index, field, extent, element) in splice.operands() {
        let at = match extent {
            Extent::Scalar => None,
            Extent::PerRow => Some("m"),
            Extent::PerColumn => Some("n"),
            Extent::PerElement => Some("m * p.n + n"),
        };
        let value = match (element, at) {
            (None, _) => "0".into(),
            (Some(_), None) => {
                scalars += &format!(" float scalar{index};");
                format!("p.scalar{index}")
            }
            (Some(element), Some(at)) => {
                parameters += &format!(" const void* tensor{index},");
                arguments += &format!(" tensor{index},");
                format!("load<{}>(tensor{index}, {at})", name(element))
            }
        };
        line(format!("float operand{index} = {value}; /* {} */", field.escape_default()));
        if splice.formula.expression.contains(&format!("has_operand{index},")) {
            line(format!("bool has_operand{index} = {};", element.is_some()));
        }
    }
    line(format!("return {};", splice.formula.expression));
    format!(
        "#define TENSOR_PARAMETERS{parameters}\n#define TENSOR_ARGUMENTS{arguments}\n\
         #define SCALARS{scalars}{gain}\n#define EPILOGUE{body}\n\n"
    )
}
