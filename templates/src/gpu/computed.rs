//! How to compute codes or levels from states, as expressions that are both CUDA and WGSL.

use nibblesmith_dsl::gpu::Backend;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::numerics::{self, QUAD, States, Sum, Trellis};

use crate::engine::context;

context! {
    struct Computed {
        /// The field words that hold a chunk's states.
        state_words: usize,
        state_bits: u32,
        /// For indices: the bit of the one for weight `i`, among those words.
        index_bit: Option<String>,
        rings: Option<Rings>,
        /// The weights of the quad at `i`.
        weights: Vec<Weight>,
        /// `code`, `bytes` or `halves`.
        sum: &'static str,
        lowest: i32,
        signs: Option<Signs>,
        /// The bits of a code that kernels expect to be inverted.
        flip: u8,
    }

    struct Rings {
        ring_words: usize,
        view_words: usize,
        rows: usize,
        columns: usize,
        /// Where the view of `row` starts in its ring.
        origin: String,
        /// Where the windows of the quad at `i` start in a view, at the earliest.
        offset: String,
        /// How far from there 32 bits are read, each time that they are.
        reads: Vec<i32>,
    }

    /// Its state is in one of the reads, from bit `shift` on.
    struct Weight { read: usize, shift: i32, hash: String }

    /// The word with the signs of weight `i`, and the code that they mirror about.
    struct Signs { word: String, middle: u32 }
}

pub(super) fn describe(
    layout: &Layout,
    computed: &numerics::Computed,
    backend: Backend,
) -> Computed {
    let (block, state_bits) = (layout.numerics().block, computed.state_bits);
    let block_start = format!("i / {block}u * {}u", computed.record_words(block));
    let mut places = [(0, 0); QUAD];
    let (index_bit, rings) = match &computed.states {
        States::Indices(weights) => {
            let bit = format!("{block_start} * 32u + i % {block}u / {weights}u * {state_bits}u");
            (Some(bit), None)
        }
        States::Trellis(trellis) => (None, Some(rings(trellis, state_bits, &mut places))),
    };
    let weight =
        |(index, (read, shift))| Weight { read, shift, hash: hash(computed, index, backend) };
    let (sum, lowest, middle) = match computed.sum {
        Sum::Code => ("code", 0, None),
        Sum::SignedCode(middle) => ("code", 0, Some(middle)),
        Sum::Bytes(lowest) => ("bytes", lowest, None),
        Sum::Halves => ("halves", 0, None),
    };
    let signs = middle.map(|middle| Signs {
        word: format!("{block_start} + {}u + i % {block}u / 32u", computed.state_words(block)),
        middle: middle.into(),
    });
    let weights = places.into_iter().enumerate().map(weight).collect();
    let (state_words, flip) = (layout.state_words, layout.levels.flip);
    Computed { state_words, state_bits, index_bit, rings, weights, sum, lowest, signs, flip }
}

/// Sets the read and the shift of each weight of a quad. Windows that fit 32 bits share a read.
fn rings(trellis: &Trellis, state_bits: u32, places: &mut [(usize, i32); QUAD]) -> Rings {
    let least = (0..QUAD).map(|index| trellis.offset(index)).min().unwrap_or(0);
    let mut order: [(i32, usize); QUAD] =
        std::array::from_fn(|index| ((trellis.offset(index) - least) as i32, index));
    order.sort_unstable();
    let mut reads: Vec<i32> = Vec::new();
    for (start, index) in order {
        if reads.last().is_none_or(|read| start - read + state_bits as i32 > 32) {
            reads.push(start);
        }
        places[index] = (reads.len() - 1, start - reads[reads.len() - 1]);
    }
    // A stride backwards counts where its bit is clear, so that no sum is negative.
    let terms = |name: &str, strides: &[i32], skipped: usize| -> String {
        let term = |(bit, stride): (usize, &i32)| {
            let not = if *stride < 0 { "~" } else { "" };
            format!(" + (({not}{name} >> {bit}u) & 1u) * {}u", stride.abs())
        };
        strides.iter().enumerate().skip(skipped).map(term).collect()
    };
    let backward: i32 = trellis.row_strides.iter().map(|stride| stride.min(&0)).sum();
    let first = (trellis.origin(0) as i32 + backward).rem_euclid(trellis.ring_bits as i32);
    Rings {
        ring_words: trellis.ring_words(),
        view_words: trellis.view_words(state_bits),
        rows: trellis.rows(),
        columns: trellis.columns(),
        origin: format!("{first}u{}", terms("row", &trellis.row_strides, 0)),
        offset: format!("0u{}", terms("i", &trellis.column_strides, QUAD.ilog2() as usize)),
        reads,
    }
}

/// The hash of `state`, for one weight of the quad at `i`.
fn hash(computed: &numerics::Computed, index: usize, backend: Backend) -> String {
    let constant = |all: &[u32]| {
        let own = |quad: usize| format!("{:#010x}u", all[(QUAD * quad + index) % all.len()]);
        (1..all.len() / QUAD).fold(own(0), |earlier, quad| {
            let (holds, own) = (format!("i % {}u == {}u", all.len(), QUAD * quad), own(quad));
            match backend {
                Backend::Cuda => format!("({holds} ? {own} : {earlier})"),
                _ => format!("select({earlier}, {own}, {holds})"),
            }
        })
    };
    computed.hash.infix("state", &constant)
}
