//! Packed weights, and the method that they were packed for.

use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::conv::{Filter, Geometry, Integers, decode};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::record::Words;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::call::{self, Call};
use super::codes::{Codes, magnitude};
use super::depthwise::{self, Depthwise};
use super::direct::Direct;
use super::numbers::Numbers;
use super::output::Output;
use super::patches::Input;
use super::product::Product;
use super::tiles::{Scales, Tiles, WIDTH};
use super::winograd::{self, Winograd};
use crate::cpu::driver::Sums;
use crate::cpu::driver::work::{WorkingSet, multiplying};
use crate::spec::Routines;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::pool::{Pool, Team, Work};
use crate::values::affine::internal::Codec;
use crate::values::element::Values;
use crate::{Context, Element, Epilogue, Error, Result, RowsMut};

/// Writes the record of one block into a lane: `(row, block, lane, words)`.
pub(super) type Read<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// The weights of a convolution, packed for one instruction set.
#[derive(Clone)]
pub struct Weights {
    pub(super) filter: Filter,
    tiles: Tiles,
    method: Method,
    /// The scales of the output channels and [`WIDTH`] more, if the activations are quantized.
    scales: Option<Vec<f32>>,
    /// The greatest magnitudes of a sum and of a scale, if the tiles can write codes.
    greatest: Option<[f32; 2]>,
}

#[derive(Clone)]
enum Method {
    Product(Product),
    Direct(Direct),
    Depthwise(Depthwise),
    Winograd(Winograd),
}

/// Whether such a convolution runs on the tiles of a matmul. Any other has nothing to tune.
pub fn has_variants(signature: &Signature, isa: Isa, filter: &Filter) -> bool {
    // Up to this depth, a matmul spends more on its blocks and stages than its tiles save.
    const SHALLOW: usize = 256;
    let is_quantized = signature.mode() == Mode::Quantized;
    // Tiles of byte products need no blocks or stages, and win at every depth.
    let has_better =
        isa.has_byte_dot() || filter.matrix()[1] <= SHALLOW || suits_winograd(isa, filter);
    !(filter.transposed || filter.is_depthwise() || is_quantized && has_better)
}

fn suits_winograd(isa: Isa, filter: &Filter) -> bool {
    !isa.has_byte_dot() && Winograd::suits(filter)
}

impl Weights {
    /// Packs `matrix`, which is the filter's. `read(row, block, lane, words)` writes the record of
    /// one block into a lane.
    pub fn pack(
        signature: &Signature,
        isa: Isa,
        filter: Filter,
        matrix: Matrix,
        read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
    ) -> Result<Self> {
        Self::pack_for(Tiles::new(isa)?, filter, (signature, &matrix, &read))
    }

    /// Like [`pack`](Self::pack), for any tiles.
    pub fn pack_for(
        tiles: Tiles,
        filter: Filter,
        source: (&Signature, &Matrix, Read),
    ) -> Result<Self> {
        const WHAT: &str = "the decoded weights";
        let (signature, matrix, read) = source;
        let (numerics, mode) = (signature.numerics(), signature.mode());
        ensure!(
            mode.convolves(),
            Unsupported,
            "a convolution cannot have `{}` activations",
            mode.name()
        );
        ensure!(!matrix.transform.is_some(), Unsupported, "a convolution cannot have a transform");
        assert_eq!([matrix.n, matrix.k], filter.matrix());
        matrix.validate(numerics).map_err(Error::new)?;
        let integers = (mode == Mode::Quantized).then(|| {
            // A row has its levels, and its scale is held up to four times over.
            memory::require(matrix.n, matrix.k.saturating_add(16), WHAT)?;
            Integers::new(numerics, matrix, read).map_err(Error::new)
        });
        let integers = integers.transpose()?;
        let scales = integers.as_ref().map(|weights| [&weights.scales[..], &[0.0; WIDTH]].concat());
        let greatest_sum = integers.as_ref().map_or(0, Integers::greatest_sum);

        let method = if has_variants(signature, tiles.isa, &filter) {
            Method::Product(Product::pack(&filter, source, integers.as_ref())?)
        } else if let Some(integers) = &integers
            && suits_winograd(tiles.isa, &filter)
            && greatest_sum <= winograd::GREATEST_SUM
        {
            Method::Winograd(Winograd::pack(&filter, &tiles, integers)?)
        } else {
            let numbers = match integers {
                Some(integers) => Numbers::Integers(integers),
                None => {
                    memory::require(matrix.n * matrix.k, size_of::<f32>(), WHAT)?;
                    Numbers::Floats(decode(numerics, matrix, read))
                }
            };
            if filter.is_depthwise() && greatest_sum <= depthwise::GREATEST_SUM {
                Method::Depthwise(Depthwise::pack(&filter, &tiles, &numbers)?)
            } else {
                Method::Direct(Direct::pack(&filter, &tiles, &numbers)?)
            }
        };
        let channels = match method {
            Method::Depthwise(_) => filter.outputs,
            _ => filter.group_outputs(),
        };
        let writes_codes =
            tiles.isa.has_byte_dot() && !filter.transposed && channels.is_multiple_of(4);
        let greatest = scales
            .as_ref()
            .filter(|_| writes_codes)
            .map(|scales| [greatest_sum as f32, magnitude(scales)]);
        Ok(Self { filter, tiles, method, scales, greatest })
    }

    /// The memory that the packed weights take.
    pub fn bytes(&self) -> usize {
        match &self.method {
            Method::Product(method) => method.bytes(),
            Method::Direct(method) => method.bytes(),
            Method::Depthwise(method) => method.bytes(),
            Method::Winograd(method) => method.bytes(),
        }
    }

    /// The name of the method; `None` for a matmul.
    pub fn fixed_method(&self) -> Option<&'static str> {
        match self.method {
            Method::Product(_) => None,
            Method::Direct(_) => Some("direct"),
            Method::Depthwise(_) => Some("depthwise"),
            Method::Winograd(_) => Some("winograd"),
        }
    }
}

/// Weights with the code that convolves by them, and the sizes of a call.
pub(super) struct Convolution<'a> {
    weights: &'a Weights,
    pub geometry: Geometry,
    tile: (Variant, Routines),
}

impl<'a> Convolution<'a> {
    /// # Safety
    /// The routines were generated for the variant's tile and for the signature that `weights`
    /// were packed with, and this processor has their instruction set.
    pub unsafe fn new(weights: &'a Weights, geometry: Geometry, tile: (Variant, Routines)) -> Self {
        assert_eq!(weights.filter, geometry.filter);
        Self { weights, geometry, tile }
    }

    pub fn scratch_bytes(&self, threads: usize) -> usize {
        let [m, ..] = self.geometry.product();
        match &self.weights.method {
            _ if m == 0 => 0,
            // SAFETY: see `new`.
            Method::Product(method) => unsafe { method.scratch_bytes(self.tile, m, threads) },
            Method::Direct(method) => call::scratch_bytes(threads, method.room()),
            Method::Depthwise(method) => call::scratch_bytes(threads, method.room()),
            Method::Winograd(method) => call::scratch_bytes(threads, method.room()),
        }
    }

    /// `x` is codes if it has a codec. Only the first and the last stage are compiled for each type
    /// and epilogue.
    pub fn run<X: Element, Y: Element>(
        &self,
        room: (&Pool, &mut [u8]),
        work: Work,
        (x, codec): (&[X], Option<Codec>),
        epilogue: &impl Epilogue,
        y: RowsMut<Y>,
    ) -> Result<()> {
        self.check(&room, (X::values(x), codec))?;
        let input = Input::new(&self.geometry, x, codec.unwrap_or(Codec::UNIT));
        let output = Output::new(&self.geometry, y, epilogue, self.weights.tiles.isa)?;
        let greatest =
            self.weights.greatest.map(|[sum, scale]| sum * input.codec.scale.abs() * scale);
        let codes = greatest.and_then(|greatest| output.codes(greatest));
        // SAFETY: every method passes each sum once.
        self.run_method((room.0.team(work), room.1), input, codes, &|sums| unsafe {
            output.finish(sums)
        })
    }

    fn check(
        &self,
        (pool, scratch): &(&Pool, &mut [u8]),
        (x, codec): (Values, Option<Codec>),
    ) -> Result<()> {
        crate::cpu::driver::check_mode(self.weights.scales.is_some(), codec.is_some())?;
        let (len, needed) = (x.len(), self.geometry.input_len());
        ensure!(len == needed, "x has {len} values, but its shape has {needed}");
        let (len, needed) = (scratch.len(), self.scratch_bytes(pool.threads()));
        ensure!(len >= needed, "the scratch buffer has {len} bytes, but this call needs {needed}");
        Ok(())
    }

    /// Its weights join `recent`.
    pub fn work(&self, recent: &mut WorkingSet) -> Work {
        let (Geometry { filter, .. }, [m, n, k]) = (&self.geometry, self.geometry.product());
        let Weights { tiles, scales, .. } = self.weights;
        let value_bytes = if scales.is_some() { 4 / tiles.integer_kind().per_word() } else { 4 };
        // An output of a transposed convolution meets only the taps of its phase.
        let phases: usize = self.geometry.phases().iter().product();
        // A product costs more if each lane needs an input of its own.
        let cost = if filter.is_depthwise() { 3 * filter.axes[2].stride.min(2) } else { 1 };
        let shape = [m, n * filter.groups, cost * k.div_ceil(phases.max(1))];
        multiplying(tiles.isa, shape, value_bytes as f32)
            .max(recent.reading(self.weights, self.weights.bytes()))
    }

    fn run_method(
        &self,
        (team, scratch): (Team, &mut [u8]),
        input: Input,
        codes: Option<Codes>,
        finish: &(dyn Fn(Sums) + Sync),
    ) -> Result<()> {
        let (Weights { tiles, method, scales, .. }, geometry) = (self.weights, &self.geometry);
        let Codec { scale: x_scale, zero_point, .. } = input.codec.unsigned();
        let scales = scales.as_deref().map(|channels| Scales { x_scale, zero_point, channels });
        let call = Call { geometry, input, tiles, scales, team, codes, finish };
        match method {
            _ if geometry.batch == 0 => {}
            // SAFETY: see `new`.
            Method::Product(method) => unsafe { method.run(self.tile, &call, scratch)? },
            Method::Direct(method) => method.run(&call, scratch),
            Method::Depthwise(method) => method.run(&call, scratch),
            Method::Winograd(method) => method.run(&call, scratch),
        }
        Ok(())
    }
}

/// Runs any variant as users' calls are run. `x` is `f32`, or, for the mode `quantized`, `i8` codes
/// with the scale 1.
///
/// # Safety
/// `routines` were generated for the tile of `variant` and for the signature that `weights` were
/// packed with, and this processor has their instruction set.
pub unsafe fn run<X: Element>(
    context: &mut Context,
    weights: &Weights,
    geometry: &Geometry,
    variant: Variant,
    routines: &Routines,
    x: &[X],
    y: &mut [f32],
) -> Result<()> {
    // SAFETY: the caller's promise.
    let convolution = unsafe { Convolution::new(weights, *geometry, (variant, *routines)) };
    let codec = matches!(X::values(x), Values::I8(_)).then_some(Codec::UNIT);
    let bytes = convolution.scratch_bytes(context.threads());
    let work = convolution.work(&mut context.recent);
    convolution.run(context.pool_and_scratch(bytes)?, work, (x, codec), &(), y.into())
}
