//! A convolution: a product for each group, or the depthwise kernel. A dispatch binds whole images.

use std::ops::Range;

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::wgsl::Config;
use nibblesmith_dsl::ir::conv::Geometry;

use super::product::{self, Addressing, Batch, ConvRange, Outputs, Parameters};
use super::view::View;
use super::{batches, check_bindings, dispatch, outputs, source};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::kernel::ProgramKey;
use crate::gpu::parameters::definitions;
use crate::gpu::window::Window;
use crate::gpu::{Backend, Binding, Plan, Resource};
use crate::values::epilogue::runtime::Extent;

/// The groups of one dispatch. With their slices of K, they fit a grid's z.
const MAX_GROUPS: usize = 2047;

/// The buffers of `depthwise`, besides the epilogue's: the weights, `x` and `y`.
const DEPTHWISE_BINDINGS: usize = 3;

/// As many images as can be bound at once.
struct Images {
    /// The output pixels of these images.
    rows: usize,
    /// Each binding comes with the place of its first value.
    x: (Binding, usize),
    outputs: Vec<(Binding, usize)>,
}

/// The members that a convolution adds to the parameters of `prepare` and of `multiply`.
fn parameters(geometry: &Geometry, range: ConvRange) -> (Batch, Parameters<'static>) {
    let (window, range) = (Some(Window::new(geometry)), Some(range));
    let batch = Batch { window: window.clone(), range: range.clone(), ..Default::default() };
    (batch, Parameters { window, range, ..Default::default() })
}

pub(super) fn plan(call: &Call, config: Config, geometry: &Geometry) -> Result<Plan> {
    let (matrix, (batch, own)) = (call.matrix, &parameters(geometry, ConvRange::default()));
    let addressing = Addressing { bodies: &[Body::Window, Body::Patches], batch, parameters: own };
    product::plan(call, config, &addressing, |launches| {
        let most = launches.rows_within(matrix.target.patch_bytes / 2);
        // Each group is to have rows enough for a tile.
        let batch_groups = matrix.groups.min(MAX_GROUPS).min(most.div_ceil(64));
        for images in images(call, geometry)? {
            for rows in
                batches(0..images.rows, launches.whole_tiles(most / batch_groups, images.rows))
            {
                for groups in batches(0..matrix.groups, batch_groups) {
                    let range = ConvRange {
                        first_row: rows.start as u32,
                        rows: rows.len() as u32,
                        first_group: groups.start as u32,
                        x_at: images.x.1 as u32,
                    };
                    let (batch, own) = parameters(geometry, range);
                    launches.prepare(groups.len() * rows.len(), images.x.0, batch);
                    let outputs = images.outputs.iter().copied();
                    launches.multiply([rows.len(), groups.len()], (0, matrix.n), outputs, &own);
                }
            }
        }
        Ok(())
    })
}

pub(in crate::gpu) fn depthwise(call: &Call, geometry: &Geometry) -> Result<Plan> {
    check_bindings(call, DEPTHWISE_BINDINGS)?;
    let (matrix, features, [n, k]) =
        (call.matrix, source::storage_features(call), geometry.filter.matrix());
    // The epilogue and the window are a product's, and so read a product's struct.
    let sizes = |rows: usize, x_at: usize| {
        let range = ConvRange { rows: rows as u32, x_at: x_at as u32, ..Default::default() };
        Parameters { m: rows as u32, n: n as u32, ..parameters(geometry, range).1 }
    };
    let key = ProgramKey::Depthwise(Backend::Wgsl, call.key(features));
    let program = matrix.kernel.program(&key, || {
        let head = [
            source::directives(features),
            source::activations(call, 1, "p", features),
            definitions(Backend::Wgsl, &[&Outputs::unbound(call).complete(call, sizes(0, 0))]),
            source::outputs(call, DEPTHWISE_BINDINGS, features),
        ];
        let bodies = [Body::Window, Body::Epilogue, Body::Depthwise];
        source::program(matrix, &call.label("depthwise"), &head, &bodies, None)
    })?;

    let weights = Binding::read(Resource::Weights(0), 4 * n as u64 * k as u64);
    let convolve = |Images { rows, x: (x, x_at), outputs }| {
        let outputs = Outputs::new(call, outputs.into_iter());
        let (workgroups, bindings) =
            ((rows * n).div_ceil(128), [&[weights, x][..], &outputs.bindings].concat());
        dispatch(
            "depthwise",
            workgroups as u64,
            128,
            bindings,
            &outputs.complete(call, sizes(rows, x_at)),
        )
    };
    let dispatches = images(call, geometry)?.into_iter().map(convolve).collect();
    Ok(Plan { program, dispatches, scratch_bytes: 0 })
}

fn images(call: &Call, geometry: &Geometry) -> Result<Vec<Images>> {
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
    let outputs = outputs(call, [image, 1], strides).into_iter().map(View::of_images);
    let outputs: Vec<_> = outputs.zip(widths).collect();
    let x = View::new("x", Resource::Input(0), &call.x, [inputs, 1]).of_images();

    let (limit, mut batch) = (call.matrix.target.binding_bytes as u64, usize::MAX);
    for (view, width) in outputs.iter().chain(&[(x, inputs)]) {
        batch = batch.min(view.rows_within(limit, *width)?);
    }
    let bind = |images: Range<usize>| {
        let bound = |(view, width): &(View, usize)| view.bind(&images, &(0..*width));
        // Nothing empty can be bound. If the input is all padding, nothing is read either.
        let nothing = (Binding::read(Resource::Weights(0), 4), 0);
        let x = if inputs == 0 { nothing } else { bound(&(x, inputs)) };
        Images { rows: images.len() * pixels, x, outputs: outputs.iter().map(bound).collect() }
    };
    Ok(batches(0..geometry.batch, batch).map(bind).collect())
}
