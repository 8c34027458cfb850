//! The `wgmma` family, for Hopper. It scales weights in registers, and rounds them to the type of `x`.

use std::fmt::{self, Display};

use super::books::RESERVED_SHARED_BYTES;
use super::{Config, Scaling, SharedBook, Tile};
use crate::gpu::family::{MAX_SPLIT, numbers};
use crate::gpu::layout::Layout;
use crate::gpu::{Arithmetic, Element, Family, Problem, Target};
use crate::ir::record::PANEL;

/// The weights of a row in one stage.
const PART: usize = 128;

/// The shared memory of a multiprocessor.
const PROCESSOR_SHARED_BYTES: usize = 228 << 10;
/// Shared memory that the kernel declares for a table of levels.
const LEVEL_TABLE_BYTES: usize = 1024;
/// What the kernel's consumers have after the producer has given up its own.
const TRADED_REGISTERS: usize = 232;

const ROWS: [usize; 6] = [8, 16, 32, 64, 128, 256];
/// Panels for each warp, and warpgroups.
const WIDTHS: [[usize; 2]; 3] = [[2, 2], [1, 2], [1, 1]];
const STAGES: [usize; 5] = [8, 6, 4, 3, 2];
const CLUSTERS: [usize; 2] = [1, 2];

/// A tile on Hopper's tensor cores. Written `wgmma_m128_p2_g2_s4_c1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Wgmma {
    /// Rows of activations in a block: the instruction's n.
    pub rows: usize,
    /// Panels that each warp works on.
    pub panels: usize,
    /// Warpgroups that multiply. They divide N.
    pub warpgroups: usize,
    /// The depth of the pipeline, in 128 weights of a row.
    pub stages: usize,
    /// Blocks, side by side along N, that share their copies of the activations.
    pub cluster: usize,
}

impl Wgmma {
    /// The name of the family's body.
    pub const BODY: &str = "cuda_wgmma";

    /// The only compute capability that has the instruction. Its code is compiled as `sm_90a`.
    pub const CAPABILITY: u32 = 90;

    /// The dynamic shared memory of a block: its stages, its outputs on their way out, its
    /// mbarriers, and room to align the stages.
    pub fn dynamic_shared_bytes(self, layout: &Layout) -> usize {
        let (parts, warps) = (layout.chunk / PART, 4 * self.warpgroups);
        let chunks = (self.stages + parts - 1).div_ceil(parts) * warps * self.panels;
        let outputs = warps * 8 * (self.panels * PANEL + 4) * 4;
        self.stages * (self.rows * PART * 2 + 16) + chunks * layout.chunk_bytes() + outputs + 1024
    }

    /// The blocks that share a multiprocessor.
    pub fn blocks(self, layout: &Layout) -> usize {
        let bytes = self.shared_bytes(layout, Element::Bf16) + RESERVED_SHARED_BYTES;
        let fit = |blocks: &usize| {
            blocks * bytes <= PROCESSOR_SHARED_BYTES
                && self.registers(layout) <= self.offered_registers(*blocks)
        };
        (2..=4).rev().find(fit).unwrap_or(1)
    }

    fn sums(self) -> usize {
        self.panels * self.rows / 2
    }

    /// Whether the producer is a whole warpgroup, so that it can give the consumers its registers.
    fn trades_registers(self) -> bool {
        self.warpgroups == 2 && self.rows >= if self.panels == 2 { 64 } else { 256 }
    }

    /// What a consumer can have. Each of four schedulers has 512 registers for a lane of all its warps.
    fn offered_registers(self, blocks: usize) -> usize {
        match self.trades_registers() && blocks == 1 {
            true => TRADED_REGISTERS,
            false => (512 / (blocks * self.threads() / 32).div_ceil(4) / 8 * 8).min(255),
        }
    }

    /// About what a consumer needs, with its second batch of weights.
    fn registers(self, layout: &Layout) -> usize {
        self.sums() + self.panels * (Scaling::registers(layout) + 8) + 48
    }

    /// The share of the device's time in which blocks work, with this split-K. Starting a slice
    /// and handing its sums over count as 256 weights a row, and one more for each of the tile's rows.
    fn efficiency(self, problem: &Problem, split: usize) -> f64 {
        let (layout, [m, n, k]) = (problem.layout, problem.shape);
        let config = Config { tile: Tile::Wgmma(self), split };
        let (chunks, slices) = config.slices(k.div_ceil(layout.chunk));
        let places = problem.target.processors.max(1).saturating_mul(self.blocks(layout));
        let waves = self.count(m, n).saturating_mul(slices).div_ceil(places).max(1);
        let overhead = 256 + if slices > 1 { self.rows * slices } else { 0 };
        let time = waves as f64 * (chunks * layout.chunk + overhead) as f64;
        self.count(m, n) as f64 * k as f64 / (places as f64 * time)
    }

    /// The two splits that should be fastest, and none.
    fn splits(self, problem: &Problem) -> Vec<Config> {
        let (tile, k) = (Tile::Wgmma(self), problem.shape[2]);
        let slices = |split| Config { tile, split }.slices(k.div_ceil(problem.layout.chunk)).1;
        let mut splits = Vec::from_iter((1..=(k / 512).clamp(1, MAX_SPLIT)).map(slices));
        splits.dedup();
        let efficiency = |split: &usize| self.efficiency(problem, *split);
        crate::sort_by(&mut splits, |a, b| efficiency(b).total_cmp(&efficiency(a)));
        splits.truncate(2);
        splits.extend((!splits.contains(&1)).then_some(1));
        splits.into_iter().map(|split| Config { tile, split }).collect()
    }

    /// The tiles that cover M, or half of it, each with the deepest pipeline for each number of
    /// blocks on a multiprocessor, and of copies of the codebooks. The first is a guess at the
    /// fastest, which nothing has timed.
    pub(super) fn candidates(problem: &Problem) -> Vec<Config> {
        let (layout, [m, ..]) = (problem.layout, problem.shape);
        let wanted = m.clamp(ROWS[0], 256).next_power_of_two();
        let copies = |tile: &Self| -> usize {
            Tile::Wgmma(*tile).shared_books(problem).iter().map(|book| book.copies).sum()
        };
        let mut tiles = Vec::new();
        for rows in ROWS.into_iter().rev().filter(|rows| [wanted, wanted / 2].contains(rows)) {
            // Activations are worth sharing where they are most of a stage.
            let clusters = CLUSTERS.into_iter().filter(|cluster| *cluster == 1 || rows >= 128);
            for (cluster, [panels, warpgroups]) in clusters.flat_map(|it| WIDTHS.map(|w| (it, w))) {
                let all = STAGES.map(|stages| Self { rows, panels, warpgroups, stages, cluster });
                let mut depths = Vec::from_iter(all.into_iter().filter(|tile| tile.fits(problem)));
                depths.dedup_by_key(|tile| (tile.blocks(layout), copies(tile)));
                tiles.extend(depths);
            }
        }
        let mut configs =
            Vec::from_iter(tiles.into_iter().map(|tile| (tile, tile.splits(problem))));
        // A weight is decoded once for all rows, and an activation is copied once for all columns.
        let promise = |(tile, splits): &(Self, Vec<Config>)| {
            let [rows, columns] = tile.shape().map(|size| size as f64);
            let overlap = (tile.warpgroups * tile.blocks(layout)).min(2) * tile.stages.min(3);
            let cost = m.div_ceil(tile.rows) as f64 * (rows + 48.0 + 32.0 * rows / columns);
            tile.efficiency(problem, splits[0].split) * overlap as f64 / cost
        };
        crate::sort_by(&mut configs, |a, b| {
            promise(b).total_cmp(&promise(a)).then_with(|| copies(&b.0).cmp(&copies(&a.0)))
        });
        configs.into_iter().flat_map(|(_, splits)| splits).collect()
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let [rows, panels, warpgroups, stages, cluster, split] =
            numbers(text.strip_prefix("wgmma_")?, ['m', 'p', 'g', 's', 'c', 'k'])?;
        let tile = Tile::Wgmma(Self { rows, panels, warpgroups, stages, cluster });
        Some(Config { tile, split })
    }
}

impl Family for Wgmma {
    fn runs_on(&self, target: &Target) -> bool {
        target.compute_capability == Some(Self::CAPABILITY)
    }

    fn suits(&self, layout: &Layout) -> bool {
        ROWS.contains(&self.rows)
            && WIDTHS.contains(&[self.panels, self.warpgroups])
            && STAGES.contains(&self.stages)
            && CLUSTERS.contains(&self.cluster)
            && self.registers(layout) <= self.offered_registers(1)
            && Scaling::suits(layout)
    }

    fn arithmetic(&self) -> Arithmetic {
        Arithmetic::Scaled
    }

    fn convolves(&self) -> bool {
        false
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, 4 * self.warpgroups * self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        128 * self.warpgroups + if self.trades_registers() { 128 } else { 32 }
    }

    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        self.dynamic_shared_bytes(layout) + LEVEL_TABLE_BYTES + SharedBook::least_bytes(layout)
    }

    /// A cluster's last block may have no columns of its own.
    fn count(&self, m: usize, n: usize) -> usize {
        let [rows, columns] = self.shape();
        m.div_ceil(rows).saturating_mul(n.div_ceil(columns).next_multiple_of(self.cluster))
    }
}

impl Display for Wgmma {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warpgroups, stages, cluster } = self;
        write!(f, "wgmma_m{rows}_p{panels}_g{warpgroups}_s{stages}_c{cluster}")
    }
}
