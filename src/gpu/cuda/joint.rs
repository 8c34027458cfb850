//! Several products in one `prepare` and one `multiply`, or if they are direct in one `multiply`.
//!
//! Each product's own source goes into a namespace, where its kernels become functions. The joint
//! kernels take the arguments of all products, and call the function that a block belongs to.

use nibblesmith_dsl::gpu::{Body, Variant, joint};

use super::word;
use crate::Result;
use crate::gpu::each::{self, Part, Product};
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};

/// One variant for all, since a launch has one size of block. It is the least of their defaults,
/// because the format that needs the most registers asks for that.
pub(in crate::gpu) fn variants(products: &[Product]) -> Option<Vec<Variant>> {
    let (m, input) = (products[0].call.m, products[0].call.x.element);
    let n = products.iter().fold(0, |n: usize, product| n.saturating_add(product.call.matrix.n));
    let defaults = products
        .iter()
        .map(|product| product.chooser.for_joint(product.call.matrix, input, [m, n]));
    let variant = defaults.min()?;
    let takes_part = |Product { call, chooser, .. }: &Product| {
        joint::allows(&call.matrix.problem(m, input), variant)
            && !chooser.stands_alone(call.matrix, m, input)
    };
    products.iter().all(takes_part).then(|| vec![variant; products.len()])
}

pub(in crate::gpu) fn join(parts: &[Part]) -> Result<Option<Plan>> {
    let program = each::program(parts, || source(parts))?;
    let mut multiply =
        Dispatch { bindings: Vec::new(), parameters: Vec::new(), ..parts[0].multiply.clone() };
    // x stays, and each product has a range of scratch that is laid out as in its own plan.
    let mut prepare = parts[0].prepare.as_ref().map(|first| Dispatch {
        grid: [1, 0, 1],
        bindings: first.bindings[..1].into(),
        ..first.clone()
    });
    let (mut scratch_bytes, mut blocks) = (0, 0);
    for (index, part) in parts.iter().enumerate() {
        let offset = u64::next_multiple_of(scratch_bytes, 256);
        let placed = |&binding: &Binding| match binding.resource {
            Resource::Scratch => Binding { offset, ..binding },
            _ => binding,
        };
        if let Some((prepare, own)) = prepare.as_mut().zip(part.prepare.as_ref()) {
            scratch_bytes = offset + own.bindings[1].bytes;
            prepare.bindings.extend(own.bindings[1..].iter().map(placed));
            if part.preparer == index {
                prepare.grid = [prepare.grid[0].max(own.grid[0]), prepare.grid[1] + 1, 1];
            }
        }
        multiply.bindings.extend(part.multiply.bindings.iter().map(placed));
        let [tiles, slices, _] = part.multiply.grid;
        blocks += u64::from(tiles) * u64::from(slices);
        multiply.shared_bytes = multiply.shared_bytes.max(part.multiply.shared_bytes);
        multiply.parameters.extend(part.multiply.parameters.iter().chain(&[tiles, slices]));
    }
    multiply.grid = [word(blocks)?, 1, 1];
    let prepare = prepare.map(|it| Dispatch { parameters: multiply.parameters.clone(), ..it });
    Ok(Some(Plan {
        program,
        dispatches: prepare.into_iter().chain([multiply]).collect(),
        scratch_bytes,
    }))
}

fn source(parts: &[Part]) -> Result<String> {
    let elements = parts[0].call.matrix.kernel.body(&Body::Elements.name(Backend::Cuda))?;
    let mut text = format!("#define JOINED 1\n\n{elements}");
    // Products with the same program share its namespace.
    let space = |part: &Part| {
        parts.iter().take_while(|other| other.program.name != part.program.name).count()
    };
    let mut members = String::new();
    for (index, part) in parts.iter().enumerate() {
        members += &format!(
            "    program{}::Parameters product{index};\n    u32 tiles{index}, slices{index};\n",
            space(part)
        );
        if space(part) == index {
            let own = part.program.text.replacen(&*elements, "", 1);
            text += &format!("\nnamespace program{index} {{\n\n{own}\n{}}}\n", undefinitions(&own));
        }
    }

    let (mut prepare_parameters, mut prepare_body) = (String::new(), String::new());
    let (mut multiply_parameters, mut multiply_body) = (String::new(), String::new());
    let mut preparers = 0;
    for (i, part) in parts.iter().enumerate() {
        let (own, from) = (space(part), part.preparer);
        let columns = part.call.matrix.columns.as_ref().map(|_| format!("columns{i}, "));
        let table =
            String::from_iter(columns.iter().map(|name| format!("const u32* __restrict__ {name}")));
        prepare_parameters += &format!("uint4* scratch{i}, {table}");
        let columns = columns.unwrap_or_default();
        prepare_body += &if from == i {
            preparers += 1;
            let row = preparers - 1;
            format!(
                "    if (blockIdx.y == {row}) program{own}::prepare(x, scratch{i}, {columns}p.product{i});\n"
            )
        } else {
            format!(
                "    if (blockIdx.y == 0) program{own}::clear_counts(scratch{i}, p.product{i});\n"
            )
        };

        let tensors = (0..part.call.tensors.len()).map(|tensor| format!("tensor{i}_{tensor}, "));
        let (x_parameters, x, prepared) = match part.prepare {
            Some(_) => {
                (format!("uint4* scratch{i}, "), format!("scratch{i}, "), format!("scratch{from}"))
            }
            None => {
                (format!("const void* x{i}, {table}"), format!("x{i}, {columns}"), "nullptr".into())
            }
        };
        multiply_parameters +=
            &format!("\n    const uint4* __restrict__ weights{i}, {x_parameters}void* y{i}, ");
        multiply_parameters.extend(tensors.clone().map(|name| format!("const void* {name}")));
        multiply_parameters.pop();
        multiply_body += &format!(
            "    if (block < p.tiles{i} * p.slices{i}) {{\n        \
             program{own}::Block own = {{ block % p.tiles{i}, block / p.tiles{i}, p.slices{i} }};\n        \
             return program{own}::multiply(own, {prepared}, weights{i}, {x}y{i}, {}p.product{i});\n    \
             }}\n    \
             block -= p.tiles{i} * p.slices{i};\n",
            String::from_iter(tensors)
        );
    }
    let threads = parts[0].multiply.threads;
    text += &format!("\nstruct Parameters {{\n{members}}};\n\n");
    if parts[0].prepare.is_some() {
        text += &format!(
            "// The grid has a row for each form that x is prepared in. Counts are cleared after the first\n\
             // product's `prepare`, which waits for earlier kernels.\n\
             extern \"C\" __global__ void __launch_bounds__(256) prepare(const void* x, {prepare_parameters}Parameters p) {{\n\
             {prepare_body}}}\n\n"
        );
    }
    Ok(format!(
        "{text}extern \"C\" __global__ void BOUNDS({threads}) multiply({multiply_parameters}\n    Parameters p\n) {{\n    \
         u32 block = blockIdx.x;\n{multiply_body}}}\n"
    ))
}

/// Takes back each macro that `text` defines, since macros ignore namespaces.
fn undefinitions(text: &str) -> String {
    let mut names = Vec::from_iter(
        text.lines().filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next()),
    );
    names.sort_unstable();
    names.dedup();
    names.iter().map(|name| format!("#undef {name}\n")).collect()
}
