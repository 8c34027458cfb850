//! Several products in one `prepare` and one `multiply`.
//!
//! Each product's own source is [linked](super::link) in, and the joint entry points call the
//! function that a workgroup belongs to. Both bind each form of the prepared activations first.
//! Then `prepare` has `x` and the tables of columns, and `multiply` has each product's weights,
//! `y` and tensors.

use std::collections::{BTreeSet, HashMap};

use nibblesmith_dsl::gpu::wgsl::{self, Tile};
use nibblesmith_dsl::gpu::{Config, Variant, joint};
use nibblesmith_dsl::ir::record::PANEL;

use super::grid;
use super::link::{Linker, is_directive};
use super::view::ALIGNMENT;
use crate::Result;
use crate::gpu::each::{self, Part, Product};
use crate::gpu::{Binding, Dispatch, Plan};

/// The most workgroup memory that a product has of its own: a table of levels.
const TABLE_BYTES: usize = 1024;

// Where each product's workgroups end is one vector of the parameters.
const _: () = assert!(joint::MAX_PRODUCTS == 4);

/// Each product's own tile, if all are unfused GEMV tiles with as many threads. Other tiles each take most
/// of the workgroup memory, and at their sizes a dispatch costs little.
pub(in crate::gpu) fn variants(products: &[Product]) -> Option<Vec<Variant>> {
    let own = |Product { call, chooser, .. }: &Product| {
        let problem = call.matrix.problem(call.m, call.x.element);
        let variant = joint::unsplit(chooser.choose(&problem).0);
        let is_gemv = matches!(variant.config, Config::Wgsl(wgsl::Config { tile: Tile::Gemv(tile), .. }) if !tile.is_fused);
        let fits =
            4 * team_sums(variant) + products.len() * TABLE_BYTES <= problem.target.shared_bytes;
        (is_gemv && fits).then_some(variant)
    };
    let variants = products.iter().map(own).collect::<Option<Vec<_>>>()?;
    let threads = |variant: &Variant| variant.config.family().threads();
    variants.iter().all(|variant| threads(variant) == threads(&variants[0])).then_some(variants)
}

/// The floats in which a GEMV tile adds its teams' sums.
fn team_sums(variant: Variant) -> usize {
    let tile = variant.config.family();
    tile.threads() / PANEL * tile.shape().iter().product::<usize>()
}

/// The parts that prepare activations, with their indices.
fn preparers<'a>(parts: &'a [Part]) -> impl Iterator<Item = (usize, &'a Part<'a>)> {
    parts.iter().enumerate().filter(|(index, part)| part.preparer == *index)
}

/// `None` if the device cannot bind all their buffers at once.
pub(in crate::gpu) fn join(parts: &[Part]) -> Result<Option<Plan>> {
    let (mut prepared, mut scratch_bytes) = (Vec::new(), 0u64);
    for (_, part) in preparers(parts) {
        let offset = scratch_bytes.next_multiple_of(ALIGNMENT);
        prepared.push(Binding { offset, ..part.prepare().bindings[1] });
        scratch_bytes = offset + part.prepare().bindings[1].bytes;
    }
    let tables = preparers(parts).flat_map(|(_, part)| &part.prepare().bindings[2..]);
    let inputs = prepared.iter().chain(&parts[0].prepare().bindings[..1]).chain(tables);
    let own = parts.iter().flat_map(|part| {
        let bindings = &part.multiply.bindings;
        bindings[..1].iter().chain(&bindings[3..])
    });
    let dispatches = vec![
        joined(preparers(parts).map(|(_, part)| part.prepare()), inputs.copied().collect()),
        joined(
            parts.iter().map(|part| &part.multiply),
            prepared.iter().chain(own).copied().collect(),
        ),
    ];
    let most = parts[0].call.matrix.target.bindings;
    if dispatches.iter().any(|dispatch| dispatch.bindings.len() > most) {
        return Ok(None);
    }
    let program = each::program(parts, || Ok(source(parts)))?;
    Ok(Some(Plan { program, dispatches, scratch_bytes }))
}

/// The parameters are where each part's workgroups end, and then those of each part.
fn joined<'a>(parts: impl Iterator<Item = &'a Dispatch>, bindings: Vec<Binding>) -> Dispatch {
    let (mut parameters, mut end, mut last) = (vec![0; joint::MAX_PRODUCTS], 0, None);
    for (index, part) in parts.enumerate() {
        end += part.grid[0] * part.grid[1];
        parameters[index] = end;
        parameters.extend(&part.parameters);
        last = Some(part);
    }
    let &Dispatch { entry, threads, .. } = last.expect("there are parts");
    Dispatch { entry, grid: grid(end.into()), threads, shared_bytes: 0, bindings, parameters }
}

fn source(parts: &[Part]) -> String {
    let lines = parts.iter().flat_map(|part| part.program.text.lines());
    let directives = BTreeSet::from_iter(lines.filter(|line| is_directive(line)));
    let mut text = String::from_iter(directives.iter().map(|line| format!("{line}\n")));

    let forms = preparers(parts).count();
    let (mut next_prepared, mut next_input, mut next_own) = (0.., forms.., forms..);
    for (index, Part { program, preparer, .. }) in parts.iter().enumerate() {
        let mut imports = HashMap::from([
            ("p", format!("products.part{index}")),
            ("batch", format!("batches.part{preparer}")),
            ("team_sums", "team_sums".into()),
            ("slice_sums", "slice_sums".into()),
        ]);
        if index > 0 {
            imports.insert("x_values", "x_values_0".into());
        }
        if *preparer != index {
            imports.extend(
                ["prepared", "Fragment", "columns"]
                    .map(|name| (name, format!("{name}_{preparer}"))),
            );
        }
        let binding = &mut |name: &str| {
            let numbers = match name {
                "prepared" => &mut next_prepared,
                "x_values" | "columns" => &mut next_input,
                _ => &mut next_own,
            };
            numbers.next().expect("the range has no end")
        };
        let mut linker = Linker { suffix: format!("_{index}"), imports, binding };
        text += &format!("\n// Product {index}\n\n{}", linker.link(&program.text));
    }

    let sums = parts.iter().map(|part| team_sums(part.variant)).max().unwrap_or(1);
    text += &format!(
        "\n// All products\n\n\
         var<workgroup> team_sums: array<f32, {sums}>;\n\
         // No product is split, so nothing uses this.\n\
         var<private> slice_sums: array<f32, 1>;\n"
    );
    let (preparers, all) =
        (Vec::from_iter(preparers(parts).map(|(index, _)| index)), Vec::from_iter(0..parts.len()));
    text += &entry_point(parts[0].prepare(), ["Batch", "Batches"], next_input.start, &preparers);
    text + &entry_point(&parts[0].multiply, ["Parameters", "Products"], next_own.start, &all)
}

/// The entry point of `dispatch` for the parts with these `indices`, and its uniform buffer, which
/// is a struct `whole` with a `member` for each part.
fn entry_point(
    dispatch: &Dispatch,
    [member, whole]: [&str; 2],
    binding: usize,
    indices: &[usize],
) -> String {
    let (Dispatch { entry, threads, .. }, uniform) = (dispatch, whole.to_lowercase());
    let (mut members, mut calls, mut start) = (String::new(), Vec::new(), "0u".to_owned());
    for (place, index) in indices.iter().enumerate() {
        let end = format!("{uniform}.ends[{place}]");
        members += &format!("    @align(16) part{index}: {member}_{index},\n");
        calls.push(format!("if number < {end} {{\n        {entry}_{index}(vec3u(number - {start}, 0u, 0u), grid, thread);\n    }}"));
        start = end;
    }
    format!(
        "\nstruct {whole} {{\n    // Where the workgroups of each part end.\n    ends: vec4u,\n{members}}}\n\n\
         @group(0) @binding({binding}) var<uniform> {uniform}: {whole};\n\n\
         @compute @workgroup_size({threads})\n\
         fn {entry}(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {{\n    \
         let number = workgroup_number_0(id, grid);\n    {}\n}}\n",
        calls.join(" else ")
    )
}
