//! What the GEMV family takes of a device and of a call: subgroups to add its teams' sums, and
//! where a fused tile finds its activations.

use nibblesmith_dsl::gpu::wgsl::{Dialect, Features};

const SUBGROUP_SUM: &str = "\
const LANES = 4u;
fn add_lanes(value: Sum) -> Sum {
    let pair = value + subgroupShuffleXor(value, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}
";

const LONE_SUM: &str = "const LANES = 1u;\nfn add_lanes(value: Sum) -> Sum { return value; }\n";

/// The subgroups that the kernel uses, and the source of its `add_lanes`.
pub(super) fn prelude(offered: Features) -> (Option<Dialect>, &'static str) {
    (offered.subgroups, if offered.subgroups.is_some() { SUBGROUP_SUM } else { LONE_SUM })
}

const STAGE_X: &str = "\
fn stage(tile: Tile, first_k: u32, thread: u32) { stage_x(tile, first_k, thread); }

fn quad_of_x(m: u32, k: u32) -> vec4f {
    let at = p.x_at + m * p.x_stride + min(k, p.k - 4u);
    let quad = vec4f(activation(at), activation(at + 1u), activation(at + 2u), activation(at + 3u));
    return select(vec4f(), quad, k < p.k);
}
";

const STAGE_PREPARED: &str = "\
fn stage(tile: Tile, first_k: u32, thread: u32) { stage_prepared(tile, first_k, thread); }
fn quad_of_x(m: u32, k: u32) -> vec4f { return vec4f(); }
";

/// The source of a fused tile's `stage`. A binding counts as used by all code that names it, so no
/// constant could make this choice.
pub(super) fn staging(reads_x: bool) -> &'static str {
    if reads_x { STAGE_X } else { STAGE_PREPARED }
}
