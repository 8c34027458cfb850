//! The kernels that have never run on a GPU, and are meant to replace the defaults.

/// A kind of kernel that the tuner tries early, that `verify` checks like a default, and that
/// in CUDA `emit --arch` adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Contender {
    /// `matvec_direct`, for one row, or two in the mode `i8`.
    DirectGemv,
    /// `mma_direct`, for up to 16 rows.
    DirectMma,
    /// `mma_scaled_direct`, for up to 16 rows of 16 bits.
    ScaledDirectMma,
    /// `wgmma`, for rows of 16 bits on Hopper.
    Wgmma,
    /// `mma_scaled`, for more than 8 rows of 16 bits.
    ScaledMma,
    /// WGSL's `fused` tiles, which prepare their own activations.
    Fused,
}

impl Contender {
    /// Every kind.
    pub const ALL: [Self; 6] = [
        Self::DirectGemv,
        Self::DirectMma,
        Self::ScaledDirectMma,
        Self::Wgmma,
        Self::ScaledMma,
        Self::Fused,
    ];
}
