//! A register-only loop of a tile's own instructions: what the tile would reach if loads, stores,
//! moves, loop counters and dependencies cost nothing.

use std::collections::BTreeMap;

use nibblesmith::Context;
use nibblesmith_tuner::roofline::together;

use super::compiled::{Kernel, Matrices, library};
use super::layer::Shape;
use super::rounds::Job;
use super::{Result, trace};

/// The K of the traced product: whole blocks of every format, in a loop that stays decoded.
const DEPTH: usize = 256;
/// About 2 ms.
const PASS_INSTRUCTIONS: usize = 16 << 20;
const PASSES: usize = 3;
/// This register and the next two are only read. The others take results in turn.
const SOURCES: usize = 13;

pub struct TileLoop {
    run: unsafe extern "C" fn(usize),
    turns: usize,
    /// The multiply-adds that the tile does with one turn's instructions.
    products: usize,
    /// The count of each instruction in a turn.
    pub mix: String,
}

/// An instruction without the numbers of its registers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Form {
    mnemonic: String,
    /// `xmm`, `ymm` or `zmm`, then any mask; or an immediate or another kind of register.
    operands: Vec<String>,
}

impl TileLoop {
    pub fn new(job: &Job, kernel: &Kernel) -> Result<Self> {
        let tile = kernel.variant.tile;
        let shape = Shape { n: tile.n, k: DEPTH, count: 1 };
        let mut matrices = Matrices::new(job.inputs(), kernel, &[shape], 1)?;
        let mut context = Context::with_threads(1)?;
        let mut product = || matrices.time(&mut context, kernel, tile.m, 1).map(drop);
        // Allocating would take many steps.
        product()?;
        let (mut forms, mut mnemonics) = (BTreeMap::new(), BTreeMap::new());
        for (text, count) in trace::instructions(kernel.routines.multiply as usize, product)? {
            let Some(form) = Form::of(&text) else { continue };
            *mnemonics.entry(form.mnemonic.clone()).or_insert(0) += count;
            *forms.entry(form).or_insert(0) += count;
        }
        // Evenly mixed, so that every kind of unit always has work.
        let mut turn = Vec::from_iter(forms.iter().flat_map(|(form, &count)| {
            (0..count).map(move |index| ((index as f64 + 0.5) / count as f64, form))
        }));
        turn.sort_by(|a, b| a.0.total_cmp(&b.0));
        let body = turn.iter().enumerate().map(|(index, (_, form))| form.spell(index) + "\n");
        let source = format!(
            r#"#[unsafe(no_mangle)]
            pub unsafe extern "C" fn run(turns: usize) {{
                std::arch::asm!("vzeroall\n.p2align 6\n2:\n{}dec rcx\njnz 2b\nvzeroupper",
                    inout("rcx") turns => _, clobber_abi("C"), options(raw, nomem, nostack));
            }}"#,
            String::from_iter(body)
        );
        let mix = mnemonics.iter().map(|(mnemonic, count)| format!("{count} {mnemonic}"));
        Ok(Self {
            // SAFETY: that is its type in the source above.
            run: unsafe { *library(&source)?.get("run")? },
            turns: PASS_INSTRUCTIONS
                .checked_div(turn.len())
                .ok_or("the tile has no vector arithmetic")?,
            products: tile.m * shape.weights(),
            mix: Vec::from_iter(mix).join(", "),
        })
    }

    pub fn gflops(&self, threads: usize) -> f64 {
        // SAFETY: it has the instructions that the tile just ran, and touches no memory.
        let pass = |_| together::seconds(threads, |_| unsafe { (self.run)(self.turns) });
        let seconds = (0..PASSES).map(pass).fold(f64::INFINITY, f64::min);
        2e-9 * (threads * self.turns * self.products) as f64 / seconds
    }
}

impl Form {
    /// None unless `text` is arithmetic with a vector for its result.
    fn of(text: &str) -> Option<Self> {
        let text = text.split('#').next()?.trim();
        let name_start = if text.starts_with('{') { text.find(' ')? + 1 } else { 0 };
        let (mnemonic, operands) = text.split_at(name_start + text[name_start..].find(' ')?);
        let operands = Vec::from_iter(operands.trim().split(','));
        let is_vector = |operand: &str| operand.get(1..3) == Some("mm");
        let is_any = |words: &[&str]| words.iter().any(|word| mnemonic.contains(word));
        let only_moves =
            is_any(&["vmov", "gather"]) || is_any(&["broadcast"]) && text.contains('[');
        let only_clears = is_any(&["xor"]) && operands.get(1) == operands.get(2);
        if !is_vector(operands[0]) || only_moves || only_clears {
            return None;
        }
        let generalize = |&operand: &&str| match operand {
            _ if is_vector(operand) => {
                format!("{}{}", &operand[..3], operand[3..].trim_start_matches(char::is_numeric))
            }
            _ if !operand.contains('[') => operand.into(),
            // Memory becomes a register of the width that it stands for.
            _ if operand.contains("BCST") || operand.contains("{1to") => operands[0][..3].into(),
            _ if operand.starts_with("ZMM") => "zmm".into(),
            _ if operand.starts_with("YMM") => "ymm".into(),
            _ => "xmm".into(),
        };
        Some(Self {
            mnemonic: mnemonic.into(),
            operands: operands.iter().map(generalize).collect(),
        })
    }

    /// As the `index`th instruction of the loop.
    fn spell(&self, index: usize) -> String {
        let registers = if self.operands[0].starts_with("zmm") { 32 } else { 16 };
        let result = index % (registers - 3);
        let result = if result < SOURCES { result } else { result + 3 };
        let numbers = [result].into_iter().chain(SOURCES..);
        let operands = self.operands.iter().zip(numbers);
        let operands =
            operands.map(|(operand, number)| operand.replacen("mm", &format!("mm{number}"), 1));
        format!("{} {}", self.mnemonic, Vec::from_iter(operands).join(", "))
    }
}
