//! Plans for convolutions. A dispatch binds whole images.

use std::ops::Range;

use nibblesmith_dsl::ir::conv::Geometry;

use super::matrix::Matrix;
use super::stages::Stages;
use super::{DEPTHWISE_BINDINGS, batches, check_bindings, dispatch, outputs, source, words};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::{Binding, Matmul, Plan, Resource, window};
use crate::values::epilogue::runtime::Extent;

/// With their slices of K, these fit a grid's z.
const MAX_GROUPS: usize = 2047;

/// As many images as can be bound at once.
struct Images {
    /// Their output pixels.
    rows: usize,
    /// Each binding comes with the place of its first value.
    x: (Binding, usize),
    outputs: Vec<(Binding, usize)>,
}

pub fn passes(stages: &mut Stages, geometry: &Geometry) -> Result<()> {
    let (matmul, most) = (stages.matmul, stages.rows_within(stages.matmul.target.patch_bytes / 2));
    // Each group is to have rows enough for a tile.
    let batch_groups = matmul.groups.min(MAX_GROUPS).min(most.div_ceil(64));
    for images in images(matmul, geometry, stages.call)? {
        for rows in batches(0..images.rows, stages.whole_tiles(most / batch_groups, images.rows)) {
            for groups in batches(0..matmul.groups, batch_groups) {
                let mut window = window::words(geometry);
                window.extend(words([rows.start, rows.len(), groups.start, images.x.1]));
                let patches = groups.len() * rows.len();
                let sizes = words([patches, matmul.places, stages.row_spans]);
                stages.prepare(patches, images.x.0, [&window[..], &sizes].concat());
                let outputs = images.outputs.iter().copied();
                stages.multiply([rows.len(), groups.len()], (0, &(0..matmul.n)), outputs, window);
            }
        }
    }
    Ok(())
}

pub(in crate::gpu) fn depthwise(matmul: &Matmul, geometry: &Geometry, call: &Call) -> Result<Plan> {
    check_bindings(matmul, DEPTHWISE_BINDINGS, call)?;
    let [n, k] = geometry.filter.matrix();
    let weights = Binding::read(Resource::Weights(0), 4 * n as u64 * k as u64);
    let convolve = |Images { rows, x, outputs }| {
        let (outputs, places): (Vec<_>, Vec<_>) = outputs.into_iter().unzip();
        let mut parameters = window::words(geometry);
        // It has no use for what a product has between `n` and `y_at`.
        parameters.extend(words([0, rows, 0, x.1, rows, n, 0, 0, 0, 0, 0, 0, 0]));
        parameters.extend(places.into_iter().map(|at| at as u32).chain(call.scalar_words()));
        let (workgroups, bindings) = ((rows * n).div_ceil(128), [vec![weights, x.0], outputs]);
        dispatch("depthwise", workgroups as u64, 128, bindings.concat(), parameters)
    };
    let dispatches = images(matmul, geometry, call)?.into_iter().map(convolve).collect();
    Ok(Plan { program: source::depthwise(matmul, call)?, dispatches, scratch_bytes: 0 })
}

fn images(matmul: &Matmul, geometry: &Geometry, call: &Call) -> Result<Vec<Images>> {
    let (inputs, image) = (geometry.input_strides().image, geometry.output_strides().image);
    let (pixels, channels) = (image / geometry.filter.outputs, geometry.filter.outputs);
    // The values that an image has of a tensor.
    let width = |extent| match extent {
        Extent::PerRow => pixels,
        Extent::PerColumn => channels,
        _ => image,
    };
    let strides = |extent| [if extent == Extent::PerColumn { 0 } else { width(extent) }, 1];
    let widths = [image].into_iter().chain(call.splice.tensors().map(|tensor| width(tensor.2)));
    let outputs = outputs(call, [image, 1], strides).into_iter().map(Matrix::of_images);
    let outputs: Vec<_> = outputs.zip(widths).collect();
    let x = Matrix::new("x", Resource::Input(0), &call.x, [inputs, 1]).of_images();

    let (limit, mut batch) = (matmul.target.binding_bytes as u64, usize::MAX);
    for (matrix, width) in outputs.iter().chain(&[(x, inputs)]) {
        batch = batch.min(matrix.rows_within(limit, *width)?);
    }
    let bind = |images: Range<usize>| {
        let window = |(matrix, width): &(Matrix, usize)| matrix.window(&images, &(0..*width));
        // Nothing empty can be bound. If the input is all padding, nothing is read either.
        let nothing = (Binding::read(Resource::Weights(0), 4), 0);
        let x = if inputs == 0 { nothing } else { window(&(x, inputs)) };
        Images { rows: images.len() * pixels, x, outputs: outputs.iter().map(window).collect() }
    };
    Ok(batches(0..geometry.batch, batch).map(bind).collect())
}
