//! What `verify` checks on a GPU. Every kernel, type and tile together would take hours to
//! compile, so each is checked with a seeded choice of the others.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use nibblesmith::gpu::Element;
use nibblesmith_check::gpu::epilogues::Formula;
use nibblesmith_dsl::gpu::{Arithmetic, Contender, Variant};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::trial::{KernelTrial, SEEDS_IN_A_TRIAL};
use super::{Check, Gpu, Trial};
use crate::problem::shape::Shape;
use crate::problem::variant::gpu_tile;

/// Between them, these values of M have every tile among their candidates.
const ROWS: [usize; 9] = [1, 2, 4, 8, 16, 32, 64, 128, 512];
/// A K that is enough for the deepest pipeline to wrap around, and for split-K.
const DEPTH: usize = 2304;
/// Values of N. A narrow matrix gets split-K, and a wide one does not.
const WIDTHS: [usize; 2] = [1024, 1 << 16];
/// The seeded cases of affine quantization, of layers, and of an engine's calls.
const SEEDS: usize = 32;

pub struct Design<'a> {
    pub gpu: &'a Gpu,
    /// Each kernel, with the shapes that it is checked on besides the usual ones.
    pub kernels: Vec<(&'a Signature, Vec<Shape>)>,
    pub elements: &'a [Element],
    /// Whether each kernel gets every tile, rather than each mode.
    pub is_deep: bool,
}

/// A trial, and the index of its kernel if it has one.
pub type Entry = (Option<usize>, Trial);

impl Design<'_> {
    /// The kinds of check take turns, so that any beginning of the list has some of each.
    pub fn trials(&self) -> Vec<Entry> {
        let mut random = Rng::with_seed(0);
        let kernels = 0..self.kernels.len();
        let seeds = (0..SEEDS).step_by(SEEDS_IN_A_TRIAL).filter(|_| !self.is_deep);
        let sharers = if self.is_deep { self.groups() } else { vec![kernels.clone().collect()] };
        let mut kinds = vec![
            kernels.clone().flat_map(|kernel| self.defaults(kernel)).collect(),
            kernels.flat_map(|kernel| self.dequantizing(kernel)).collect(),
            sharers.iter().flat_map(|group| self.tiles(group, &mut random)).collect(),
            self.groups().iter().flat_map(|group| self.epilogues(group, &mut random)).collect(),
            self.groups().iter().flat_map(|group| self.chains(group, &mut random)).collect(),
            self.groups().iter().flat_map(|group| self.large(group)).collect(),
            seeds
                .flat_map(|seed| {
                    [Trial::Affine, Trial::Layers, Trial::Engines, Trial::Transforms]
                        .map(|trial| (None, trial(seed)))
                })
                .collect(),
        ];
        kinds.push(self.contenders(&kinds));
        kinds.push(self.codes(&mut random));
        kinds[..3].iter_mut().for_each(|kind| random.shuffle(kind));
        let longest = kinds.iter().map(Vec::len).max().unwrap_or(0);
        let turns =
            (0..longest).flat_map(|turn| kinds.iter().filter_map(move |kind| kind.get(turn)));
        self.asked().into_iter().chain(turns.cloned()).collect()
    }

    /// The kernels that share out the epilogues, chains and large shapes.
    fn groups(&self) -> Vec<Vec<usize>> {
        let all = 0..self.kernels.len();
        if self.is_deep {
            return all.map(|kernel| vec![kernel]).collect();
        }
        // The other modes run the kernels of `f32`.
        let (integer, float) =
            all.partition(|&kernel| matches!(self.kernels[kernel].0.mode(), Mode::I8 { .. }));
        [integer, float].into_iter().filter(|group: &Vec<usize>| !group.is_empty()).collect()
    }

    /// The shapes of `--shape`.
    fn asked(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (kernel, (_, shapes)) in self.kernels.iter().enumerate() {
            for (turn, &shape) in shapes.iter().enumerate() {
                let elements = self.elements_for(kernel + turn);
                entries.extend(
                    elements.map(|element| self.default(kernel, Check::Whole, element, shape)),
                );
            }
        }
        entries
    }

    /// Each tile that is a default, with and without split-K. The types take turns until all have had one.
    fn defaults(&self, kernel: usize) -> Vec<Entry> {
        let (mut entries, mut tiles, mut types) = (Vec::new(), HashSet::new(), HashSet::new());
        for (turn, m) in ROWS.into_iter().enumerate() {
            // A type that needs more memory can have another default than the others.
            for next in 0..self.elements.len() {
                let element = self.element(kernel + turn + next);
                for shape in WIDTHS.map(|n| self.shape(kernel, m, n)) {
                    let variant = self.candidates(kernel, element, shape)[0];
                    let tile = (gpu_tile(variant), self.is_deep.then_some(element));
                    let is_due = turn + 1 == ROWS.len() && !types.contains(&element);
                    if tiles.insert(tile) || is_due {
                        types.insert(element);
                        let shapes = WIDTHS.map(|n| self.shape(kernel, m, n));
                        entries.extend(
                            shapes.map(|shape| self.default(kernel, Check::Ragged, element, shape)),
                        );
                    }
                }
            }
        }
        let mut seen = HashSet::new();
        entries.retain(|(_, trial)| seen.insert(trial.to_string()));
        entries
    }

    fn dequantizing(&self, kernel: usize) -> Vec<Entry> {
        let block = self.kernels[kernel].0.numerics().block;
        let shape = Shape { m: 1, n: 37, k: (384_usize.div_ceil(block) | 1) * block };
        self.elements_for(kernel)
            .map(|element| self.default(kernel, Check::Dequantize, element, shape))
            .collect()
    }

    /// Each tile's [`code`], with its least and its greatest split-K, in one kernel and type that allow it.
    fn tiles(&self, group: &[usize], random: &mut Rng) -> Vec<Entry> {
        type Users = BTreeMap<(usize, Element), BTreeMap<Variant, Shape>>;
        let mut tiles: BTreeMap<(bool, String), Users> = BTreeMap::new();
        for &kernel in group {
            let shapes = ROWS.iter().flat_map(|&m| WIDTHS.map(|n| self.shape(kernel, m, n)));
            for shape in shapes {
                for variant in
                    self.elements.iter().flat_map(|&input| self.candidates(kernel, input, shape))
                {
                    let users = tiles.entry(code(self.kernels[kernel].0, variant)).or_default();
                    users
                        .entry((kernel, variant.input))
                        .or_default()
                        .entry(variant)
                        .or_insert(shape);
                }
            }
        }
        let mut entries = Vec::new();
        for users in tiles.into_values() {
            let ((kernel, _), mut variants) = random.choice(users).expect("a tile has a user");
            for (variant, shape) in
                [variants.pop_first(), variants.pop_last()].into_iter().flatten()
            {
                entries.push(self.entry(kernel, Check::Ragged, variant, shape));
            }
        }
        entries
    }

    /// Here the type of `y` is chosen apart from that of `x`.
    fn epilogues(&self, group: &[usize], random: &mut Rng) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (turn, m) in [11, 1, 37].into_iter().enumerate() {
            for formula in [Formula::Gate, Formula::Accumulate] {
                let kernel = group[random.usize(..group.len())];
                let (input, shape) = (self.element(turn), self.shape(kernel, m, 61));
                let (variant, output) =
                    (self.candidates(kernel, input, shape)[0], self.element(random.usize(..)));
                let (signature, check) = (self.kernels[kernel].0.clone(), Check::Epilogue(formula));
                entries.push((
                    Some(kernel),
                    Trial::Kernel(KernelTrial { signature, check, variant, output, shape }),
                ));
            }
        }
        entries
    }

    fn chains(&self, group: &[usize], random: &mut Rng) -> Vec<Entry> {
        let side: usize = if self.gpu.software { 128 } else { 4096 };
        let chain = |(turn, m)| {
            let kernel = group[random.usize(..group.len())];
            let k = side.next_multiple_of(self.kernels[kernel].0.numerics().block);
            self.default(kernel, Check::Chain, self.element(turn), Shape { m, n: k, k })
        };
        [1, 13, 64].into_iter().enumerate().map(chain).collect()
    }

    /// An output layer and a feed-forward layer of a real model, unless a CPU would have to run them.
    fn large(&self, group: &[usize]) -> Vec<Entry> {
        // At four bits, the output layer is more than WebGPU binds at once.
        let is_usual = |kernel: &&usize| self.kernels[**kernel].0.numerics().code_bits == 4;
        let kernel = *group.iter().find(is_usual).unwrap_or(&group[0]);
        let sizes: &[[usize; 3]] = if self.gpu.software {
            &[[1, 1031, 1024], [19, 531, 1024]]
        } else {
            &[[1, 128_256, 4096], [16, 4096, 14_336], [515, 14_336, 4096]]
        };
        let trial = |(turn, &[m, n, k]): (usize, &[usize; 3])| {
            let k = k.next_multiple_of(self.kernels[kernel].0.numerics().block);
            self.default(kernel, Check::Whole, self.element(kernel + turn), Shape { m, n, k })
        };
        sizes.iter().enumerate().map(trial).collect()
    }

    /// What the defaults get, for the kinds that are to replace them: each kernel on a ragged shape,
    /// and the epilogues, chains and large shapes among `kinds`. The types take turns.
    fn contenders(&self, kinds: &[Vec<Entry>]) -> Vec<Entry> {
        let mut seen = HashSet::new();
        let mut add = |entries: &mut Vec<Entry>, case: usize, kernel: usize, check, shape| {
            for input in (0..self.elements.len()).map(|next| self.element(case + next)) {
                for variant in self.gpu.contenders(self.kernels[kernel].0, input, shape) {
                    // Each type has its own way of scaling weights, which all such kinds share.
                    let is_for_each_type = variant.contender() == Some(Contender::ScaledMma);
                    if seen.insert((case, variant.contender(), is_for_each_type.then_some(input))) {
                        entries.push(self.entry(kernel, check, variant, shape));
                    }
                }
            }
        };
        let mut entries = Vec::new();
        let others = kinds
            .iter()
            .flatten()
            .filter_map(|(kernel, trial)| Some(((*kernel)?, trial.kernel()?)))
            .filter(|(_, trial)| !matches!(trial.check, Check::Ragged | Check::Dequantize));
        for (case, (kernel, trial)) in (self.kernels.len()..).zip(others) {
            add(&mut entries, case, kernel, trial.check, trial.shape);
        }
        for kernel in 0..self.kernels.len() {
            for m in [[128, 16, 64, 8][kernel % 4], 16, 1] {
                add(&mut entries, kernel, kernel, Check::Ragged, self.shape(kernel, m, WIDTHS[0]));
            }
        }
        entries
    }

    /// What floats get, for the family that multiplies the codes of `quantized` kernels.
    fn codes(&self, random: &mut Rng) -> Vec<Entry> {
        let is_quantized = |kernel: &usize| self.kernels[*kernel].0.mode() == Mode::Quantized;
        let group = Vec::from_iter((0..self.kernels.len()).filter(is_quantized));
        if group.is_empty() || self.gpu.backend().codes() != Element::U8 {
            return Vec::new();
        }
        let mut kernels = self.kernels.clone();
        kernels.iter_mut().filter(|it| it.0.mode() != Mode::Quantized).for_each(|it| it.1.clear());
        let own = Design { kernels, elements: &[Element::U8], ..*self };
        let mut entries = own.asked();
        let ragged = |&kernel: &usize| {
            own.default(kernel, Check::Ragged, Element::U8, own.shape(kernel, 64, WIDTHS[0]))
        };
        entries.extend(group.iter().map(ragged));
        let others = [
            own.large(&group),
            own.epilogues(&group, random),
            own.chains(&group, random),
            own.tiles(&group, random),
        ];
        entries.extend(others.concat());
        entries
    }

    fn default(&self, kernel: usize, check: Check, input: Element, shape: Shape) -> Entry {
        self.entry(kernel, check, self.candidates(kernel, input, shape)[0], shape)
    }

    fn entry(&self, kernel: usize, check: Check, variant: Variant, shape: Shape) -> Entry {
        (
            Some(kernel),
            Trial::Kernel(KernelTrial::new(self.kernels[kernel].0, check, variant, shape)),
        )
    }

    fn candidates(&self, kernel: usize, input: Element, shape: Shape) -> Vec<Variant> {
        self.gpu.candidates(self.kernels[kernel].0, input, shape)
    }

    fn shape(&self, kernel: usize, m: usize, n: usize) -> Shape {
        Shape { m, n, k: DEPTH.next_multiple_of(self.kernels[kernel].0.numerics().block) }
    }

    fn element(&self, turn: usize) -> Element {
        self.elements[turn % self.elements.len()]
    }

    /// The type whose turn it is, or in a deep design, all.
    fn elements_for(&self, turn: usize) -> impl Iterator<Item = Element> {
        (0..if self.is_deep { self.elements.len() } else { 1 })
            .map(move |next| self.element(turn + next))
    }
}

/// Whether `variant` quantizes `x`, and its tile. One that does not is the same code in every mode.
fn code(signature: &Signature, variant: Variant) -> (bool, String) {
    let quantizes = matches!(signature.mode(), Mode::I8 { .. })
        && variant.config.family().arithmetic() == Arithmetic::Mode;
    (quantizes, gpu_tile(variant).replace("float_", ""))
}

#[cfg(test)]
mod tests {
    use nibblesmith::gpu::Target;
    use nibblesmith_dsl::gpu::ELEMENTS;

    use super::*;
    use crate::cli::commands::verify::kernels::UNUSUAL;

    #[test]
    fn every_tile_has_a_check_and_every_kernel_its_defaults_and_all_types() {
        let signatures = UNUSUAL.iter().flat_map(|(_, numerics, modes)| {
            modes.iter().map(move |mode| format!("{numerics} activations={mode}").parse().unwrap())
        });
        let signatures: Vec<Signature> = signatures.collect();
        let hopper = Target::cuda().compute_capability(90).shared_bytes(227 << 10);
        for target in [Target::cuda(), hopper, Target::wgsl()] {
            let gpu = &Gpu {
                index: 0,
                target,
                software: false,
                compiler: String::new(),
                lacks_clock: None,
                compute_capability: None,
                cache_bytes: None,
                free_bytes: None,
                most_workers: 1,
            };
            let kernels = signatures.iter().map(|signature| (signature, Vec::new())).collect();
            let entries = Design { gpu, kernels, elements: &ELEMENTS, is_deep: false }.trials();
            let trials = entries.iter().filter_map(|(_, trial)| trial.kernel());
            let ragged = Vec::from_iter(trials.filter(|trial| trial.check == Check::Ragged));
            let tiles: HashSet<_> =
                ragged.iter().map(|it| code(&it.signature, it.variant)).collect();
            let offered = Contender::ALL.into_iter().filter(|kind| {
                match (kind, gpu.target.get_compute_capability()) {
                    (Contender::Fused, capability) => capability.is_none(),
                    (Contender::Wgmma, capability) => capability == Some(90),
                    (_, capability) => capability.is_some(),
                }
            });
            let offered = HashSet::<_>::from_iter(offered);
            let kinds = |keep: &dyn Fn(&KernelTrial) -> bool| {
                let trials = entries.iter().filter_map(|(_, trial)| trial.kernel());
                HashSet::from_iter(
                    trials.filter(|it| keep(it)).filter_map(|it| it.variant.contender()),
                )
            };
            for check in [Check::Whole, Check::Chain, Check::Epilogue(Formula::Gate)] {
                assert_eq!(kinds(&|trial| trial.check == check), offered);
            }
            for signature in &signatures {
                let own = kinds(&|trial| trial.signature == *signature);
                assert!(own == offered || offered.contains(&Contender::Fused), "{signature}");
                for input in [Element::F16, Element::Bf16] {
                    let own = kinds(&|it| it.signature == *signature && it.variant.input == input);
                    assert_eq!(
                        own.contains(&Contender::ScaledMma),
                        offered.contains(&Contender::ScaledMma)
                    );
                }
                let own =
                    Vec::from_iter(ragged.iter().filter(|trial| trial.signature == *signature));
                assert!(
                    ELEMENTS
                        .iter()
                        .all(|element| own.iter().any(|trial| trial.variant.input == *element))
                );
                for m in [1, 3, 7, 12, 20, 50, 100, 2000] {
                    let candidates =
                        |input| gpu.candidates(signature, input, Shape { m, n: 4096, k: 6144 });
                    assert!(
                        candidates(Element::F16)
                            .iter()
                            .all(|variant| tiles.contains(&code(signature, *variant)))
                    );
                    let is_default = |variant: Variant| {
                        gpu_tile(variant) == gpu_tile(candidates(variant.input)[0])
                    };
                    assert!(
                        own.iter().any(|trial| is_default(trial.variant)),
                        "{signature} at m = {m}"
                    );
                }
            }
        }
    }
}
