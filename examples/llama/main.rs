//! Runs a language model of the Llama architecture from a GGUF file, in any of ggml's formats.
//!
//! ```text
//! cargo run --release --example llama -- model.gguf generate "The three primary colours are"
//! cargo run --release --example llama -- model.gguf perplexity LICENSE-APACHE
//! cargo run --release --example llama -- model.gguf speed
//! ```
//!
//! It knows the tokenizer of `HuggingFaceTB/SmolLM2-135M-Instruct` and its larger siblings.
//! `to_gguf.py` makes a file of one.

#![forbid(unsafe_code)]

mod attention;
mod model;
mod perplexity;
mod tokenizer;

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use model::Model;
use nibblesmith::{Kernel, gguf::Gguf};
use tokenizer::Tokenizer;

const USAGE: &str = "usage: llama MODEL.gguf (generate TEXT | perplexity FILE | speed)";
/// The most that `generate` adds, and the length of both of `speed`'s runs.
const TOKENS: usize = 128;
/// The tokens that `perplexity` reads at a time, as `llama-perplexity` does by default.
const WINDOW: usize = 512;

#[derive(Kernel)]
#[kernel(weights = [ggml], activations = [i8, f32])]
struct Linear;

fn main() -> ExitCode {
    let arguments = std::env::args_os().skip(1).map(|text| text.to_string_lossy().into_owned());
    let outcome = match arguments.collect::<Vec<_>>().as_slice() {
        [path, task, text] if task == "generate" => generate(path, text),
        [path, task, text_path] if task == "perplexity" => perplexity(path, text_path),
        [path, task] if task == "speed" => speed(path),
        _ => Err(anyhow::anyhow!(USAGE)),
    };
    outcome.inspect_err(|error| eprintln!("{error:#}")).map_or(ExitCode::FAILURE, |()| 0.into())
}

fn load(path: &str) -> Result<(Model, Tokenizer)> {
    let file = Gguf::open(path)?;
    let pack = |name: &str| Ok(Linear::load(&file, name)?);
    let both = Tokenizer::load(&file).and_then(|words| Ok((Model::load(&file, pack)?, words)));
    both.with_context(|| format!("cannot run {path}"))
}

/// Continues `text`, always with the likeliest token.
fn generate(path: &str, text: &str) -> Result<()> {
    let (mut model, tokenizer) = load(path)?;
    let mut tokens = tokenizer.encode(text)?;
    ensure!(!tokens.is_empty(), "the text is empty, so there is nothing to continue");
    let mut out = std::io::stdout();
    write!(out, "{text}")?;
    for _ in 0..TOKENS {
        let logits = model.read(&tokens, 1)?;
        let ranked = logits.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1));
        let Some((token, _)) = ranked.filter(|(_, logit)| logit.is_finite()) else {
            bail!("the logits are not finite, so the weights must be damaged");
        };
        if token == tokenizer.end {
            break;
        }
        out.write_all(tokenizer.decode(token))?;
        out.flush()?;
        tokens = vec![token];
    }
    Ok(writeln!(out)?)
}

fn perplexity(path: &str, text_path: &str) -> Result<()> {
    let text = std::fs::read_to_string(text_path).with_context(|| text_path.to_owned())?;
    let (mut model, tokenizer) = load(path)?;
    // As llama.cpp reads a file.
    let tokens = tokenizer.encode(text.strip_suffix('\n').unwrap_or(&text))?;
    println!("perplexity {:.4}", perplexity::measure(&mut model, &tokens, WINDOW)?);
    Ok(())
}

/// What `llama-bench -p 128 -n 128 -r 1` does: arbitrary tokens, no sampling, and a warm-up.
fn speed(path: &str) -> Result<()> {
    let (mut model, _) = load(path)?;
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
