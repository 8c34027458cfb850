//! Numerics in words.

use nibblesmith_dsl::ir::numerics::{
    Computed, Factor, Float, FloatFormat, Gain, Map, Numerics, Small, States, Sum,
};

/// More levels than this are given by their range.
const MAX_LISTED: usize = 16;

/// Each part of the formula, with what it is.
pub fn describe(numerics: &Numerics) -> Vec<(&'static str, String)> {
    if let Map::Plain(format) = numerics.map {
        return vec![("weight", format!("a plain {}", format.name()))];
    }
    let each = |length: usize| match numerics.repeats {
        true => "for each group".to_owned(),
        false => format!("for each {length} weights"),
    };
    let float = |Float { group, format }| {
        let name = if format == FloatFormat::Given { "a float" } else { format.name() };
        format!("{name} {}", each(group))
    };
    let small = |Small { group, min, max, step }| {
        let steps = if step == 1 { String::new() } else { format!(" in steps of {step}") };
        format!("{min} to {max}{steps} {}", each(group))
    };
    let factor = |factor: Factor| {
        let times = factor.small.map(|it| format!(", times {}", small(it)));
        float(factor.float) + &times.unwrap_or_default()
    };
    let zero = numerics.zero.map(small).or(numerics.float_zero.map(float));
    let level = if zero.is_some() { "(level - zero)" } else { "level" };
    let offset = if numerics.offset.is_some() { " + offset" } else { "" };
    let gain = match numerics.gain {
        Gain::One => String::new(),
        Gain::Fixed(gain) => format!(", times {gain}"),
        Gain::Given => ", times one float for the matrix".into(),
    };
    let mut lines = vec![("weight", format!("scale * {level}{offset}"))];
    if numerics.has_byte_codes() {
        let bits = numerics.code_bits;
        lines.push(("level", format!("{}, by a code of {bits} bits", levels(numerics))));
    }
    lines.extend(numerics.decoding.computed().into_iter().flat_map(computed));
    lines.extend(numerics.decoding.codebooks().iter().map(|codebook| {
        let (rows, weights, width) = (1 << codebook.index_bits, codebook.dimension, codebook.width);
        (
            "codebook",
            format!("{rows} rows, each with {width} of the code's bits for {weights} weights"),
        )
    }));
    lines.push(("scale", factor(numerics.scale) + &gain));
    lines.extend(zero.map(|zero| ("zero", zero)));
    lines.extend(numerics.offset.map(|offset| ("offset", factor(offset))));
    lines
}

fn computed(computed: &Computed) -> [(&'static str, String); 3] {
    let bits = computed.state_bits;
    let state = match &computed.states {
        States::Indices(weights) => format!("an index of {bits} bits for each {weights} weights"),
        States::Trellis(it) => format!(
            "a window of {bits} bits that slides by {}, along a ring for each {} x {} weights",
            it.width(),
            it.rows(),
            it.columns()
        ),
    };
    let sum = match computed.sum {
        Sum::Code => ("code", "the sum of the hash's bytes".into()),
        Sum::SignedCode(middle) => (
            "code",
            format!("the sum of the hash's bytes, on the side of {middle} that a sign says"),
        ),
        Sum::Bytes(lowest) => ("level", format!("the sum of the hash's bytes, plus {lowest}")),
        Sum::Halves => ("level", "the sum of the hash's two f16".into()),
    };
    let constant = |all: &[u32]| match all {
        [one] => format!("{one:#x}"),
        _ => format!("C[i % {}]", all.len()),
    };
    [sum, ("hash", computed.hash.infix("state", &constant)), ("state", state)]
}

fn levels(numerics: &Numerics) -> String {
    if numerics.map == Map::Given {
        return "from the checkpoint's table".into();
    } else if numerics.map == Map::Rows {
        return "from a table for each row".into();
    }
    let levels = Vec::from_iter((0..1 << numerics.code_bits).map(|code| numerics.level(code)));
    if levels.len() <= MAX_LISTED && !matches!(numerics.map, Map::Linear(_)) {
        return Vec::from_iter(levels.iter().map(f32::to_string)).join(" ");
    }
    let finite = || levels.iter().copied().filter(|level| level.is_finite());
    format!("{} to {}", finite().fold(f32::MAX, f32::min), finite().fold(f32::MIN, f32::max))
}
