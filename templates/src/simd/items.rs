//! One kernel on one instruction set, as a list of items that know what they need.

use std::collections::{BTreeMap, BTreeSet};

use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::kernel::{self, Kernel};
use super::operations::{Operations, preparing_set, target_feature};
use super::templates::TEMPLATES;
use crate::engine::variables;

/// Items of a module, by their places in its list. The order of the list is that of the text.
pub(super) type Selection = BTreeSet<usize>;

/// Definitions that are only ever needed together, such as a struct and its `impl`.
struct Item {
    text: String,
    operations: Operations,
}

/// The items, and those that each entry point needs.
pub(super) struct Module {
    isa: Isa,
    items: Vec<Item>,
    pub prepare: Selection,
    /// Empty unless a tile is expanded.
    pub expand: Selection,
    pub tiles: BTreeMap<Tile, Selection>,
}

impl Module {
    /// With those of `tiles` that are for `isa`.
    pub fn new(signature: &Signature, isa: Isa, tiles: &[Tile]) -> Self {
        let tiles = Vec::from_iter(tiles.iter().copied().filter(|tile| tile.isa == isa));
        let kernel = kernel::describe(signature, isa, tiles.iter().any(|tile| tile.expanded));
        let Kernel { lanes, parts, block, step, .. } = kernel;
        let mut context = variables(&kernel);
        let render = |name: &str| TEMPLATES.render(name, &context);
        let of_mode = |name: &str| render(&format!("{}/{name}", signature.mode().name()));

        let mut items = Vec::new();
        // Returns the new item with all that it needs, directly or through others.
        let mut add = |text: String, needs: &[&Selection]| {
            let needed = needs.iter().copied().flatten().copied().chain([items.len()]).collect();
            items.push(Item { operations: Operations::used_by(&text, isa), text });
            needed
        };
        let nothing = &Selection::new();
        let lanes = format!("const LANES: usize = {lanes};\nconst PARTS: usize = {parts};\n");
        let lanes = &add(lanes, &[]);
        let block = &add(format!("/// Weights in a block.\nconst BLOCK: usize = {block};\n"), &[]);
        let step = match kernel.step_quads {
            0 => "\n".into(),
            _ => format!(
                "/// Weights after which the pattern of the codes repeats.\nconst STEP: usize = {step};\n\n"
            ),
        };
        let step = &add(step, &[]);
        let packed = &add(render("packed") + &render("stream"), &[lanes, block, step]);

        // An item needs no more than it must, so that more formats and sets can share it.
        let is_i8 = matches!(signature.mode(), Mode::I8 { .. });
        let prepared = &add(of_mode("prepared"), &[block, if is_i8 { step } else { nothing }]);
        let prepare_block = &add(of_mode("prepare"), &[prepared]);
        // `i8` tiles multiply the digits of `packed` as they are.
        let decode = if is_i8 { String::new() } else { of_mode("decode") };
        let decode = &add(decode, &[packed, prepared]);
        let prepare = add(render("prepare"), &[prepare_block]);

        let [mut expanded, mut expand] = [const { Selection::new() }; 2];
        if kernel.expands {
            expanded = add(of_mode("expanded"), &[lanes, prepared]);
            expand = add(of_mode("expand") + &render("expand"), &[decode, &expanded]);
        }
        let by_lane = kernel.quantized.as_ref().is_some_and(|quantized| quantized.by_lane);
        let add_tile = |tile: Tile| {
            context.insert("tile", &kernel::describe_tile(tile, kernel.packed.block_bytes));
            let weights = if tile.expanded { &expanded } else { decode };
            let needs = [weights, if by_lane { step } else { nothing }];
            (tile, add(TEMPLATES.render("tile", &context), &needs))
        };
        let tiles = tiles.into_iter().map(add_tile).collect();
        Self { isa, items, prepare, expand, tiles }
    }

    pub fn all(&self) -> Selection {
        (0..self.items.len()).collect()
    }

    /// The source of the items and of the operations that they call. It is not indented.
    pub fn source(&self, selection: &Selection) -> String {
        self.text(selection) + &self.operations(selection).source()
    }

    /// Their source less the features that it enables. Routines for which it is equal compute alike.
    pub fn substance(&self, selection: &Selection) -> String {
        let mut text = self.text(selection);
        for isa in BTreeSet::from([self.isa, preparing_set(self.isa)]) {
            if isa != Isa::Portable {
                text = text.replace(&target_feature(isa), "");
            }
        }
        text + &self.operations(selection).definitions().collect::<String>()
    }

    fn text(&self, selection: &Selection) -> String {
        selection.iter().map(|item| &*self.items[*item].text).collect()
    }

    fn operations(&self, selection: &Selection) -> Operations {
        let mut all = Operations::none(self.isa);
        selection.iter().for_each(|item| all.add(&self.items[*item].operations));
        all
    }
}
