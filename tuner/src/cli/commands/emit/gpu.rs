//! `nibblesmith emit` for a GPU: programs, and how to launch them.

use anyhow::Result;
use nibblesmith::gpu::{Backend, Dispatch, Element, Fused, Plan, Resource, Target};
use nibblesmith::internal::gpu::{forced, problem, variant};
use nibblesmith_check::gpu::Form;
use nibblesmith_check::gpu::layers::ConvLayer;
use nibblesmith_check::weights::{Weights, ordered_matrix};
use nibblesmith_dsl::gpu::Contender;
use nibblesmith_dsl::gpu::cuda::{OLDEST_CAPABILITY, Wgmma};
use nibblesmith_dsl::ir::signature::Op;
use serde::Serialize;
use serde_json::json;

use crate::base::console;
use crate::cli::flags::Emit;
use crate::db::lock_file;
use crate::problem::convolution::Convolution;
use crate::problem::kernel::Kernel;
use crate::problem::selection::Activations;
use crate::problem::shape::Shape;
use crate::problem::size::{Size, default_shapes};
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::gpu::{self, Gpu};

/// One product.
#[derive(Serialize)]
struct Launch {
    program: String,
    variant: String,
    #[serde(flatten)]
    shape: Shape,
    #[serde(skip_serializing_if = "Option::is_none")]
    conv: Option<Convolution>,
    weight_bytes: usize,
    scratch_bytes: u64,
    dispatches: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    entry: &'static str,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    bindings: Vec<Range>,
    parameters: Vec<u32>,
}

#[derive(Serialize)]
struct Range {
    buffer: String,
    offset: u64,
    bytes: u64,
    writable: bool,
}

/// A program, and the launches of it that were asked for.
type Program = (Plan, Vec<Launch>);

/// Which variant of a product is emitted.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// The one that a program would run.
    Running,
    /// The most promising of this kind, unless that kind is what runs, or none suits.
    Contender(Contender),
}

pub fn run(arguments: &Emit, backend: Backend) -> Result<()> {
    let Emit { selection, out, ptx, arch, json } = arguments;
    let mut target = match selection.device {
        Some(index) => Gpu::find(backend, index)?.target,
        None => gpu::any_device(backend),
    };
    if let Some(capability) = *arch {
        target = target.compute_capability(capability);
    }
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    let mut programs = Vec::new();
    for (kernel, sizes) in kernels.iter().zip(Size::asked(&kernels, selection)?) {
        let codes = (kernel.activations() == Activations::Quantized).then_some(Element::U8);
        let elements = selection.elements_or(&[Element::F32]).into_iter().chain(codes);
        if kernel.op == Op::Conv {
            let sizes = if selection.convs.is_empty() { Size::usual(kernel) } else { sizes };
            for element in elements {
                plan_convolutions(kernel, &target, element, &sizes, &mut programs)?;
            }
            continue;
        }
        let shapes = Vec::from_iter(sizes.into_iter().map(|size| size.in_whole_blocks(kernel)));
        let shapes = (!selection.shapes.is_empty()).then_some(&shapes[..]);
        for element in elements {
            plan(kernel, &target, Choice::Running, element, shapes, &mut programs)?;
        }
        // For 9.0, contenders are sized for an H100, which an H200 equals.
        let roomy = match (selection.device, *arch) {
            (_, None) => continue,
            (None, Some(Wgmma::CAPABILITY)) => {
                target.clone().processors(132).shared_bytes(227 << 10)
            }
            _ => target.clone(),
        };
        for element in selection.elements_or(&[Element::Bf16]) {
            for choice in Contender::ALL.map(Choice::Contender) {
                plan(kernel, &roomy, choice, element, shapes, &mut programs)?;
            }
        }
    }
    let extension = match backend {
        _ if *ptx => "ptx",
        Backend::Cuda => "cu",
        _ => backend.name(),
    };
    for (plan, launches) in programs {
        let compiled = ptx
            .then(|| nibblesmith::cuda::ptx(&plan, arch.unwrap_or(OLDEST_CAPABILITY)))
            .transpose()?;
        let (name, text) = (plan.name(), compiled.as_deref().unwrap_or(plan.source()));
        if *json {
            let name = format!("{name}.{extension}");
            console::print_json(&json!({ "name": name, "source": text, "launches": launches }))?;
            continue;
        }
        let launches = launches.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        let Some(folder) = out else {
            console::print(format_args!("// {name}.{extension}"))?;
            launches.iter().try_for_each(|launch| console::print(format_args!("// {launch}")))?;
            console::print(text.trim_end())?;
            continue;
        };
        console::write_file(&folder.join(format!("{name}.{extension}")), text)?;
        if !launches.is_empty() {
            console::write_file(
                &folder.join(format!("{name}.jsonl")),
                &(launches.join("\n") + "\n"),
            )?;
        }
    }
    Ok(())
}

/// Adds the products at `shapes`. Without any, those at the usual ones, and the program that
/// dequantizes.
fn plan(
    kernel: &Kernel,
    target: &Target,
    choice: Choice,
    element: Element,
    shapes: Option<&[Shape]>,
    programs: &mut Vec<Program>,
) -> Result<()> {
    let rendered = gpu::kernel(&kernel.signature, lock_file::read(&kernel.lock_path)?);
    let tensor = |rows: usize, width: usize| Form::dense(element, rows, width).tensor(());
    for &shape @ Shape { m, n, k } in shapes.unwrap_or(&default_shapes(kernel)) {
        let mut matmul = gpu::matrix((&rendered, &kernel.signature), target, shape)?;
        if let Choice::Contender(kind) = choice {
            let is_running = variant(&matmul, m, element).0.contender() == Some(kind);
            match problem(&matmul, m, element).contender(kind) {
                Some(contender) if !is_running => matmul = forced(&matmul, contender),
                _ => continue,
            }
        }
        let plan = matmul.plan(&tensor(m, k), &Fused::none(), &tensor(m, n))?;
        let launch = shapes.map(|_| Launch {
            program: plan.name().into(),
            variant: matmul.variant(m, element).to_string(),
            shape,
            conv: None,
            weight_bytes: matmul.size_in_bytes(),
            scratch_bytes: plan.scratch_bytes,
            dispatches: plan.dispatches.iter().map(step).collect(),
        });
        add(programs, plan, launch);
        if shapes.is_none() && choice == Choice::Running && element != Element::U8 {
            add(programs, matmul.plan_dequantize(&tensor(n, k))?, None);
        }
    }
    Ok(())
}

fn plan_convolutions(
    kernel: &Kernel,
    target: &Target,
    element: Element,
    sizes: &[Size],
    programs: &mut Vec<Program>,
) -> Result<()> {
    let (signature, lock) = (&kernel.signature, lock_file::read(&kernel.lock_path)?);
    let rendered = gpu::kernel(signature, lock);
    for conv @ Convolution(geometry) in sizes.iter().filter_map(|size| size.conv()) {
        let matrix = ordered_matrix(signature.numerics(), geometry.filter.matrix(), 1);
        let weights = Weights::repeating(signature, matrix);
        let ConvLayer { convolution, input, .. } =
            ConvLayer::new(&rendered, target, &geometry, &weights)?;
        let [x, y] = [geometry.input_len(), geometry.output_len()]
            .map(|len| Form::dense(element, 1, len).tensor(()));
        let plan = convolution.plan(&x, input.clone(), &Fused::none(), &y)?;
        let launch = Launch {
            program: plan.name().into(),
            variant: convolution.variant(input, element)?.to_string(),
            shape: conv.shape(),
            conv: Some(conv),
            weight_bytes: convolution.size_in_bytes(),
            scratch_bytes: plan.scratch_bytes,
            dispatches: plan.dispatches.iter().map(step).collect(),
        };
        add(programs, plan, Some(launch));
    }
    Ok(())
}

fn add(programs: &mut Vec<Program>, plan: Plan, launch: Option<Launch>) {
    match programs.iter_mut().find(|(known, _)| known.name() == plan.name()) {
        Some((_, launches)) => launches.extend(launch),
        None => programs.push((plan, launch.into_iter().collect())),
    }
}

fn step(dispatch: &Dispatch) -> Step {
    let &Dispatch { entry, grid, threads, shared_bytes, .. } = dispatch;
    let bindings = dispatch.bindings.iter().map(|binding| Range {
        buffer: match binding.resource {
            Resource::Input(_) => "x".into(),
            Resource::Output(_) => "y".into(),
            Resource::Weights(shard) => format!("weights{shard}"),
            other => format!("{other:?}").to_lowercase(),
        },
        offset: binding.offset,
        bytes: binding.bytes,
        writable: binding.writable,
    });
    Step {
        entry,
        grid,
        threads,
        shared_bytes,
        bindings: bindings.collect(),
        parameters: dispatch.parameters.clone(),
    }
}
