//! The tensor types of ggml 0.26, and those of its forks.

/// What it takes to name a type and to find the end of a tensor.
#[derive(Clone, Copy)]
pub(super) struct GgmlType {
    id: u32,
    pub name: &'static str,
    pub block_length: u64,
    pub block_bytes: u64,
    /// The bytes before each row.
    pub header_bytes: u64,
}

impl GgmlType {
    const fn new(id: u32, name: &'static str, block_length: u64, block_bytes: u64) -> Self {
        Self { id, name, block_length, block_bytes, header_bytes: 0 }
    }

    const fn after(self, header_bytes: u64) -> Self {
        Self { header_bytes, ..self }
    }

    /// Whether other files may mean another type by its id.
    pub fn is_of_a_fork(&self) -> bool {
        FORKS.iter().any(|known| known.id == self.id)
    }

    /// The size of `elements` values in rows of `k`, if those are whole blocks and it fits.
    pub fn size(&self, elements: u64, k: u64) -> Option<u64> {
        let headers = (elements / k.max(1)).checked_mul(self.header_bytes)?;
        let blocks = (elements / self.block_length).checked_mul(self.block_bytes)?;
        blocks.checked_add(headers).filter(|_| k.is_multiple_of(self.block_length))
    }

    pub fn from_id(id: u32) -> Option<Self> {
        TYPES.iter().chain(FORKS).find(|known| known.id == id).copied()
    }
}

/// The name that ggml or a fork has for a type id, in lower case.
pub fn type_name(id: u32) -> Option<&'static str> {
    GgmlType::from_id(id).map(|known| known.name)
}

/// Why no built-in scheme reads a tensor whose type goes by `name`.
pub(crate) fn why_unread(name: &str, id: Option<u32>) -> String {
    match (id.and_then(type_name), name.rsplit_once("_r")) {
        (Some(usual), _) if usual != name => format!(
            "the tensor does not have the size of {usual}, the usual meaning of its type's id; \
             the file is truncated, or from a fork that reuses the id"
        ),
        (Some(_), Some((_, rows))) => format!(
            "ik_llama.cpp interleaves {rows} rows in {name}, which this version does not undo; \
             use a file whose types do not end in `_r{rows}`"
        ),
        _ => format!("this version does not have the format {name}"),
    }
}

// The gaps are types that ggml has withdrawn.
const TYPES: &[GgmlType] = &[
    GgmlType::new(0, "f32", 1, 4),
    GgmlType::new(1, "f16", 1, 2),
    GgmlType::new(2, "q4_0", 32, 18),
    GgmlType::new(3, "q4_1", 32, 20),
    GgmlType::new(6, "q5_0", 32, 22),
    GgmlType::new(7, "q5_1", 32, 24),
    GgmlType::new(8, "q8_0", 32, 34),
    GgmlType::new(9, "q8_1", 32, 36),
    GgmlType::new(10, "q2_k", 256, 84),
    GgmlType::new(11, "q3_k", 256, 110),
    GgmlType::new(12, "q4_k", 256, 144),
    GgmlType::new(13, "q5_k", 256, 176),
    GgmlType::new(14, "q6_k", 256, 210),
    GgmlType::new(15, "q8_k", 256, 292),
    GgmlType::new(16, "iq2_xxs", 256, 66),
    GgmlType::new(17, "iq2_xs", 256, 74),
    GgmlType::new(18, "iq3_xxs", 256, 98),
    GgmlType::new(19, "iq1_s", 256, 50),
    GgmlType::new(20, "iq4_nl", 32, 18),
    GgmlType::new(21, "iq3_s", 256, 110),
    GgmlType::new(22, "iq2_s", 256, 82),
    GgmlType::new(23, "iq4_xs", 256, 136),
    GgmlType::new(24, "i8", 1, 1),
    GgmlType::new(25, "i16", 1, 2),
    GgmlType::new(26, "i32", 1, 4),
    GgmlType::new(27, "i64", 1, 8),
    GgmlType::new(28, "f64", 1, 8),
    GgmlType::new(29, "iq1_m", 256, 56),
    GgmlType::new(30, "bf16", 1, 2),
    GgmlType::new(34, "tq1_0", 256, 54),
    GgmlType::new(35, "tq2_0", 256, 66),
    GgmlType::new(39, "mxfp4", 32, 17),
    GgmlType::new(40, "nvfp4", 64, 36),
    GgmlType::new(41, "q1_0", 128, 18),
    GgmlType::new(42, "q2_0", 64, 18),
];

const FORKS: &[GgmlType] = &[
    // Prism's. ik_llama.cpp once had ternary types of other sizes under these ids.
    GgmlType::new(142, "pq2_0", 128, 34),
    GgmlType::new(143, "ptq1_0", 128, 28),
    // ik_llama.cpp's.
    GgmlType::new(133, "q6_0", 32, 26),
    GgmlType::new(134, "iq1_bn", 64, 13).after(2),
    GgmlType::new(135, "iq2_bn", 64, 16).after(4),
    GgmlType::new(137, "iq2_k", 256, 76),
    GgmlType::new(138, "iq3_k", 256, 110),
    GgmlType::new(139, "iq4_k", 256, 144),
    GgmlType::new(140, "iq5_k", 256, 176),
    GgmlType::new(141, "iq6_k", 256, 212),
    GgmlType::new(144, "iq4_ks", 256, 136).after(4),
    GgmlType::new(145, "iq2_ks", 256, 70).after(2),
    GgmlType::new(146, "iq4_kss", 256, 128).after(4),
    GgmlType::new(151, "q8_kv", 32, 32).after(8),
    GgmlType::new(152, "iq5_ks", 256, 168).after(4),
    GgmlType::new(153, "iq2_kt", 256, 68).after(4),
    GgmlType::new(154, "iq3_kt", 256, 100).after(4),
    GgmlType::new(155, "iq4_kt", 256, 128).after(4),
    GgmlType::new(156, "iq3_ks", 256, 102).after(2),
    GgmlType::new(157, "iq2_kl", 256, 86).after(2),
    GgmlType::new(158, "iq1_kt", 256, 56).after(4),
    // The same fork's types that interleave rows.
    GgmlType::new(202, "q4_0_r8", 32, 18),
    GgmlType::new(206, "q5_0_r4", 32, 22),
    GgmlType::new(208, "q8_0_r8", 32, 34),
    GgmlType::new(210, "q2_k_r4", 256, 84),
    GgmlType::new(211, "q3_k_r4", 256, 110),
    GgmlType::new(212, "q4_k_r4", 256, 144),
    GgmlType::new(213, "q5_k_r4", 256, 176),
    GgmlType::new(214, "q6_k_r4", 256, 210),
    GgmlType::new(216, "iq2_xxs_r4", 256, 66),
    GgmlType::new(217, "iq2_xs_r4", 256, 74),
    GgmlType::new(218, "iq3_xxs_r4", 256, 98),
    GgmlType::new(219, "iq1_s_r4", 32, 6).after(2),
    GgmlType::new(220, "iq4_nl_r4", 32, 18),
    GgmlType::new(221, "iq3_s_r4", 256, 110),
    GgmlType::new(222, "iq2_s_r4", 256, 82),
    GgmlType::new(223, "iq4_xs_r8", 256, 136),
    GgmlType::new(229, "iq1_m_r4", 32, 7).after(2),
    GgmlType::new(230, "bf16_r16", 1, 2),
    GgmlType::new(233, "q6_0_r4", 32, 26),
    GgmlType::new(335, "iq2_bn_r4", 64, 16).after(4),
    GgmlType::new(337, "iq2_k_r4", 256, 76),
    GgmlType::new(338, "iq3_k_r4", 256, 110),
    GgmlType::new(339, "iq4_k_r4", 256, 144),
    GgmlType::new(340, "iq5_k_r4", 256, 176),
    GgmlType::new(344, "iq4_ks_r4", 256, 136).after(4),
    GgmlType::new(352, "iq5_ks_r4", 256, 168).after(4),
    GgmlType::new(397, "q8_k_r16", 256, 258),
    GgmlType::new(398, "q8_kv_r8", 32, 32).after(4),
    GgmlType::new(399, "q8_k_r8", 256, 258),
];
