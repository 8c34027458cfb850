//! What the templates say about blocks whose codes or levels are computed from states.

use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::ir::formula::Op;
use nibblesmith_dsl::ir::numerics::{Hash, QUAD, States, Sum, Trellis};
use nibblesmith_dsl::ir::record::PANEL;

use crate::engine::context;

context! {
    struct Computed {
        /// The lines of a stored block, and those of its rows' states once any rings are dealt out.
        lines: usize,
        words: usize,
        state_bits: u32,
        /// Where the state of weight `at` starts.
        state_bit: String,
        /// Whether that is the same bit of a word in every step, and so a constant once inlined.
        is_periodic: bool,
        rings: Option<Rings>,
        /// The hash of `state`, for each weight until its constants repeat.
        hashes: Vec<String>,
        /// Weights that share a state.
        sharing: usize,
        /// `code`, `bytes` or `halves`.
        sum: &'static str,
        gives_levels: bool,
        lowest: i32,
        /// The code that signs mirror about, and the first of their lines.
        middle: Option<u8>,
        first_sign: usize,
        quads: usize,
    }

    struct Rings {
        ring_words: usize,
        view_words: usize,
        rows: usize,
        /// For each row of a panel, where its view starts.
        origins: Vec<usize>,
    }
}

pub(in crate::simd) fn describe(layout: &PanelLayout) -> Option<Computed> {
    let numerics = layout.record.numerics();
    let (computed, block) = (numerics.decoding.computed()?, numerics.block);
    let (state_bit, sharing) = match &computed.states {
        States::Indices(weights) => (format!("at / {weights} * {}", computed.state_bits), *weights),
        States::Trellis(trellis) => (window_bit(trellis, computed.state_bits), 1),
    };
    let rings = computed.trellis().map(|trellis| Rings {
        ring_words: trellis.ring_words(),
        view_words: trellis.view_words(computed.state_bits),
        rows: trellis.rows(),
        origins: (0..PANEL).map(|row| trellis.origin(row)).collect(),
    });
    let (sum, lowest, middle) = match computed.sum {
        Sum::Code => ("code", 0, None),
        Sum::SignedCode(middle) => ("code", 0, Some(middle)),
        Sum::Bytes(lowest) => ("bytes", lowest, None),
        Sum::Halves => ("halves", 0, None),
    };
    let shift = |at: usize| computed.state_bit(at) % 32;
    Some(Computed {
        lines: layout.state_lines,
        words: computed.record_words(block),
        state_bits: computed.state_bits,
        state_bit,
        is_periodic: (0..block).all(|at| shift(at) == shift(at % layout.step)),
        rings,
        hashes: (0..computed.hash.period()).map(|weight| hash(&computed.hash, weight)).collect(),
        sharing,
        sum,
        gives_levels: computed.gives_levels(),
        lowest,
        middle,
        first_sign: computed.state_words(block),
        quads: layout.step / QUAD,
    })
}

fn window_bit(trellis: &Trellis, state_bits: u32) -> String {
    let view_bits = 32 * trellis.view_words(state_bits);
    let mut text = format!("at / {} * {view_bits}", trellis.columns());
    for (bit, stride) in trellis.column_strides.iter().enumerate() {
        // A stride backwards counts where its bit is clear.
        let not = if *stride < 0 { "!" } else { "" };
        text += &format!(" + ({not}at / {} % 2) * {}", 1 << bit, stride.abs());
    }
    text
}

fn hash(hash: &Hash, weight: usize) -> String {
    let constant = |all: &[u32]| format!("splat({:#010x}_u32 as i32)", all[weight % all.len()]);
    hash.spell("state", &constant, &|op, left, operand, right| match (op, operand) {
        (Op::ShiftLeft, Hash::Constant(by)) => format!("left::<{}>({left})", by[0]),
        (Op::ShiftRight, Hash::Constant(by)) => format!("right::<{}>({left})", by[0]),
        (Op::Add, _) => format!("add({left}, {right})"),
        (Op::Multiply, _) => format!("mul({left}, {right})"),
        (Op::And, _) => format!("and({left}, {right})"),
        (Op::Or, _) => format!("or({left}, {right})"),
        _ => format!("xor({left}, {right})"),
    })
}
