//! The tensor types of ggml 0.26.

/// What it takes to name a type and to find the end of a tensor.
#[derive(Clone, Copy)]
pub(super) struct GgmlType {
    id: u32,
    pub name: &'static str,
    pub block_length: u64,
    pub block_bytes: u64,
}

impl GgmlType {
    const fn new(id: u32, name: &'static str, block_length: u64, block_bytes: u64) -> Self {
        Self { id, name, block_length, block_bytes }
    }

    pub fn from_id(id: u32) -> Option<Self> {
        TYPES.iter().find(|known| known.id == id).copied()
    }
}

/// ggml's name for a type id, in lower case.
pub fn type_name(id: u32) -> Option<&'static str> {
    GgmlType::from_id(id).map(|known| known.name)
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
