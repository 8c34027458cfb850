//! Runs a language model of the Llama architecture: a GGUF file in any of ggml's formats, or a
//! Transformers folder of floats or of any built-in tensor scheme, such as GPTQ, AWQ or MLX.
//!
//! ```text
//! cargo run --release --example llama -- MODEL generate "The three primary colours are"
//! cargo run --release --example llama -- MODEL perplexity LICENSE-APACHE
//! cargo run --release --example llama -- MODEL speed
//! cargo run --release --example llama --features cuda -- --cuda MODEL speed
//! ```
//!
//! It knows the tokenizer of `HuggingFaceTB/SmolLM2-135M-Instruct` and its larger siblings.
//! `to_gguf.py` makes a GGUF file of one. `--cuda` has run only on the CUDA emulator.

#![deny(unsafe_code)]

mod attention;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod model;
mod perplexity;
mod sizes;
mod tokenizer;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use model::Llama;
use nibblesmith::{Kernel, model::Model};
use tokenizer::Tokenizer;

const USAGE: &str = "usage: llama [--cuda] MODEL (generate TEXT | perplexity FILE | speed)";
/// The most that `generate` adds, and the length of both of `speed`'s runs.
const TOKENS: usize = 128;
/// The tokens that `perplexity` reads at a time, as `llama-perplexity` does by default.
const WINDOW: usize = 512;

#[derive(Kernel)]
#[kernel(weights = [ggml, checkpoints], activations = [i8, f32])]
#[cfg_attr(feature = "cuda", kernel(backends = [cpu, cuda]))]
struct Linear;

fn main() -> ExitCode {
    let arguments = std::env::args_os().skip(1).map(|text| text.to_string_lossy().into_owned());
    let mut arguments = arguments.peekable();
    let on_cuda = arguments.next_if_eq("--cuda").is_some();
    let open = |path: &str| Source::open(path, on_cuda);
    let outcome = match arguments.collect::<Vec<_>>().as_slice() {
        [path, task, text] if task == "generate" => open(path).and_then(|it| generate(&it, text)),
        [path, task, text] if task == "perplexity" => {
            open(path).and_then(|it| perplexity(&it, text))
        }
        [path, task] if task == "speed" => open(path).and_then(|it| speed(&it)),
        _ => Err(anyhow::anyhow!(USAGE)),
    };
    outcome.inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

/// A model's files, and where it is to run.
struct Source {
    path: String,
    file: Model,
    on_cuda: bool,
}

impl Source {
    fn open(path: &str, on_cuda: bool) -> Result<Self> {
        Ok(Self { path: path.into(), file: Model::open(path)?, on_cuda })
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.file).with_context(|| format!("cannot run {}", self.path))
    }

    /// A GPU sets memory aside for a text of `tokens`.
    fn load(&self, tokens: usize) -> Result<Box<dyn Llama>> {
        let loaded = if self.on_cuda {
            on_cuda(&self.file, tokens)
        } else {
            let pack = |name: &str| Ok(Linear::load(&self.file, name)?);
            cpu::Cpu::load(&self.file, pack).map(|model| Box::new(model) as _)
        };
        loaded.with_context(|| format!("cannot run {}", self.path))
    }
}

#[cfg(feature = "cuda")]
fn on_cuda(file: &Model, tokens: usize) -> Result<Box<dyn Llama>> {
    let model = cuda::Cuda::load::<Linear>(file, tokens)?;
    eprintln!("compiled {} programs that were not in the cache", model.gpu.programs_compiled());
    Ok(Box::new(model))
}

#[cfg(not(feature = "cuda"))]
fn on_cuda(_: &Model, _: usize) -> Result<Box<dyn Llama>> {
    bail!("--cuda needs a build with `--features cuda`")
}

/// Continues `text`, always with the likeliest token.
fn generate(source: &Source, text: &str) -> Result<()> {
    let tokenizer = source.tokenizer()?;
    let mut tokens = tokenizer.encode(text)?;
    ensure!(!tokens.is_empty(), "the text is empty, so there is nothing to continue");
    let mut model = source.load(tokens.len() + TOKENS)?;
    let mut out = std::io::stdout();
    write!(out, "{text}")?;
    for _ in 0..TOKENS {
        let logits = model.read(&tokens, 1)?;
        let ranked = logits.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
        let Some((token, _)) = ranked.filter(|(_, logit)| logit.is_finite()) else {
            bail!("the logits are not finite, so the weights must be damaged");
        };
        if tokenizer.ends.contains(&token) {
            break;
        }
        out.write_all(tokenizer.decode(token))?;
        out.flush()?;
        tokens = vec![token];
    }
    Ok(writeln!(out)?)
}

fn perplexity(source: &Source, text_path: &str) -> Result<()> {
    let text = std::fs::read_to_string(text_path).with_context(|| text_path.to_owned())?;
    // As llama.cpp reads a file.
    let tokens = source.tokenizer()?.encode(text.strip_suffix('\n').unwrap_or(&text))?;
    let mut model = source.load(WINDOW)?;
    println!("perplexity {:.4}", perplexity::measure(&mut *model, &tokens, WINDOW)?);
    Ok(())
}

/// What `llama-bench -p 128 -n 128 -r 1` does: arbitrary tokens, no sampling, and a warm-up.
fn speed(source: &Source) -> Result<()> {
    let mut model = source.load(TOKENS)?;
    let tokens: Vec<usize> = (0..TOKENS).map(|index| index * 7919 % model.vocabulary()).collect();
    for (name, batch) in [("prompt", TOKENS), ("generation", 1)] {
        model.read(&tokens[..batch], 1)?;
        model.forget();
        let start = Instant::now();
        for tokens in tokens.chunks(batch) {
            model.read(tokens, 1)?;
        }
        println!("{name} {:.1} tokens/s", TOKENS as f64 / start.elapsed().as_secs_f64());
        model.forget();
    }
    Ok(())
}
