//! What the GEMV family takes of a device: subgroups, to add its teams' sums.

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
