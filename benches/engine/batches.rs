//! Several products in one call, against a plain call for each.

use std::cell::Cell;
use std::fmt::Write;

use nibblesmith::formats::{Q4K, Q5_0, Q6K, Q8_0};
use nibblesmith::{Context, Kernel, Packed};

use crate::{Linear, Result, blocks, floats, matrix, race};

/// Copies of a layer take this much together, so that weights come from memory as a model's do.
const MODEL_BYTES: usize = 128 << 20;

pub fn each() -> Result<String> {
    let mut text = String::from(
        "## Several matrices in one call\n\nThe formats are those of Q4_K_M files, and the weights come from memory.\n\n\
         | matrices | M | plain calls, µs | `matmul_each`, µs | speed-up |\n|---|--:|--:|--:|--:|\n",
    );
    let qkv = [matrix::<Q5_0>(576, 576)?, matrix::<Q5_0>(192, 576)?, matrix::<Q8_0>(192, 576)?];
    text += &layer("SmolLM2-135M Q, K, V", qkv)?;
    let gate = matrix::<Q5_0>(1536, 576)?;
    text += &layer("SmolLM2-135M gate, up", [gate.clone(), gate])?;
    let qkv = [matrix::<Q4K>(4096, 4096)?, matrix::<Q4K>(1024, 4096)?, matrix::<Q6K>(1024, 4096)?];
    text += &layer("Llama-3-8B Q, K, V", qkv)?;
    let gate = matrix::<Q4K>(14336, 4096)?;
    Ok(text + &layer("Llama-3-8B gate, up", [gate.clone(), gate])?)
}

fn layer<const N: usize>(name: &str, layer: [Packed; N]) -> Result<String> {
    let bytes: usize = layer.iter().map(Packed::size_in_bytes).sum();
    let layers = vec![layer.clone(); MODEL_BYTES.div_ceil(bytes)];
    let (mut text, turn) = (String::new(), Cell::new(0));
    let next = || &layers[turn.replace(turn.get() + 1) % layers.len()];
    for m in [1, 16, 512] {
        let (x, calls) = (floats(m * layer[0].shape()[1]), layers.len().div_ceil(4 * m));
        let [(mut first, mut apart), (mut second, mut together)] = [(); 2]
            .map(|()| (Context::new(), layer.each_ref().map(|w| vec![0.0; m * w.shape()[0]])));
        let mut plain =
            || next().iter().zip(&mut apart).try_for_each(|(w, y)| first.matmul(w, &x, y));
        let mut each = || {
            let mut matrices = next().iter();
            second.matmul_each(&x, together.each_mut().map(|y| (matrices.next().unwrap(), y)))
        };
        let times = race([&mut || (0..calls).try_for_each(|_| plain()), &mut || {
            (0..calls).try_for_each(|_| each())
        }])?;
        assert!(apart == together, "{name} differs at m = {m}");
        let [plain, each] = times.map(|seconds| seconds * 1e6 / calls as f64);
        writeln!(text, "| {name} | {m} | {plain:.1} | {each:.1} | {:.2} |", plain / each)?;
    }
    Ok(text)
}

const EXPERTS: usize = 128;
const CHOSEN: usize = 8;

pub fn experts() -> Result<String> {
    let mut text = format!(
        "## Experts\n\nA layer of Qwen3-30B-A3B in Q4_K: each token chooses {CHOSEN} of {EXPERTS} experts at random. The plain side\n\
         packs each expert by itself, gathers its rows, makes one call for them, and scatters the results.\n\n\
         | projection | tokens | plain calls, µs | `matmul_experts`, µs | speed-up | on one thread, µs |\n|---|--:|--:|--:|--:|--:|\n",
    );
    for (name, [n, k], rows_each) in [("up", [768, 2048], 1), ("down", [2048, 768], CHOSEN)] {
        let experts =
            Linear::pack_experts("q4_k", &blocks::<Q4K>(EXPERTS * n * k), [EXPERTS, n, k])?;
        let (alone, mut rng) = (experts.clone(), fastrand::Rng::with_seed(2));
        for tokens in [1, 8, 64, 512] {
            let mut choose = || rng.choose_multiple(0..EXPERTS as u32, CHOSEN);
            let routings = [(); 64].map(|()| Vec::from_iter((0..tokens).flat_map(|_| choose())));
            let (x, turn) = (floats(tokens * rows_each * k), Cell::new(0));
            let next = || &routings[turn.replace(turn.get() + 1) % routings.len()];
            let [mut by_hand, mut at_once, mut single] =
                [(); 3].map(|()| vec![0.0; tokens * CHOSEN * n]);
            let (mut gathering, mut all, mut one) =
                (Gathering::default(), Context::new(), Context::with_threads(1)?);
            let times = race([
                &mut || gathering.run(&alone, next(), &x, &mut by_hand),
                &mut || all.matmul_experts(&experts, next(), &x, &mut at_once),
                &mut || one.matmul_experts(&experts, next(), &x, &mut single),
            ])?;
            gathering.run(&alone, &routings[0], &x, &mut by_hand)?;
            all.matmul_experts(&experts, &routings[0], &x, &mut at_once)?;
            assert!(by_hand == at_once, "{name} differs for {tokens} tokens");
            let [plain, batched, single] = times.map(|seconds| seconds * 1e6);
            let gain = plain / batched;
            writeln!(
                text,
                "| {name} | {tokens} | {plain:.0} | {batched:.0} | {gain:.2} | {single:.0} |"
            )?;
        }
    }
    Ok(text)
}

/// What an engine does without `matmul_experts`.
#[derive(Default)]
struct Gathering {
    order: Vec<usize>,
    x: Vec<f32>,
    y: Vec<f32>,
}

impl Gathering {
    fn run(
        &mut self,
        experts: &[Packed],
        choices: &[u32],
        x: &[f32],
        y: &mut [f32],
    ) -> nibblesmith::Result<()> {
        let [n, k] = experts[0].shape();
        let choices_each = choices.len() / (x.len() / k);
        self.order.clear();
        self.order.extend(0..choices.len());
        self.order.sort_unstable_by_key(|&row| choices[row]);
        for rows in self.order.chunk_by(|&a, &b| choices[a] == choices[b]) {
            self.x.clear();
            rows.iter().for_each(|row| self.x.extend_from_slice(&x[row / choices_each * k..][..k]));
            self.y.resize(rows.len() * n, 0.0);
            experts[choices[rows[0]] as usize].matmul(&self.x, &mut self.y)?;
            for (row, sums) in rows.iter().zip(self.y.chunks(n)) {
                y[row * n..][..n].copy_from_slice(sums);
            }
        }
        Ok(())
    }
}
