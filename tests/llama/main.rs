//! The Llama example on a tiny model with random weights, which `make_model.py` made.

#[path = "../../examples/llama"]
#[expect(dead_code, reason = "decoding is for the example's own `main`")]
mod example {
    pub mod attention;
    pub mod model;
    pub mod perplexity;
    pub mod tokenizer;
}

use example::{attention, model, perplexity, tokenizer::Tokenizer};
use model::Model;
use nibblesmith::formats::{F16, F32, Q4_0, Q8_0};
use nibblesmith::{Kernel, gguf::Gguf};

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, F16, F32], activations = [i8, f32])]
struct Linear;

const FILE: &[u8] = include_bytes!("tiny.gguf");

fn open(bytes: &[u8]) -> anyhow::Result<(Model, Vec<usize>)> {
    let path = tempfile::NamedTempFile::new()?;
    std::fs::write(&path, bytes)?;
    let file = Gguf::open(path)?;
    let tokens = Tokenizer::load(&file)?.encode(include_str!("text.txt").trim_end())?;
    Ok((Model::load(&file, |name| Ok(Linear::load(&file, name)?))?, tokens))
}

#[test]
fn perplexity_is_that_of_llama_cpp() {
    let (mut model, tokens) = open(FILE).unwrap();
    let theirs: f64 = include_str!("perplexity.txt").trim().parse().unwrap();
    let ours = perplexity::measure(&mut model, &tokens, 40).unwrap();
    assert!((ours / theirs - 1.0).abs() < 0.01, "{ours} against {theirs}");
}

#[test]
fn a_text_gives_the_same_logits_in_pieces_of_any_length() {
    let (mut model, tokens) = open(FILE).unwrap();
    let at_once = model.read(&tokens[..21], 21).unwrap();
    model.forget();
    let pieces = [0..1, 1..2, 2..15, 15..16, 16..17, 17..21];
    let in_pieces = pieces.map(|piece| model.read(&tokens[piece.clone()], piece.len()).unwrap());
    assert!(in_pieces.concat() == at_once);
}

#[test]
fn what_it_cannot_run_is_refused_with_the_cause() {
    let refusal = |old: &[u8], new: &[u8]| {
        let (mut bytes, mut windows) = (FILE.to_vec(), FILE.windows(old.len()));
        let at = windows.position(|window| window == old).unwrap();
        bytes[at..][..new.len()].copy_from_slice(new);
        open(&bytes).err().expect("it was accepted").to_string()
    };
    for (old, new, cause) in [
        ("llama", "mamba", "its architecture is mamba"),
        ("smollm", "falcon", "tokenizer.ggml.pre is falcon"),
        ("block_count", "block_total", "no \"llama.block_count\""),
        ("block_count\x04\0\0\0\x02", "block_count\x04\0\0\0\x01", "has the tensor blk.1."),
        ("block_count\x04\0\0\0\x02", "block_count\x04\0\0\0\x03", "no tensor \"blk.2."),
        ("count_kv\x04\0\0\0\x02", "count_kv\x04\0\0\0\x04", "[32, 64], but should be [64, 64]"),
    ] {
        let message = refusal(old.as_bytes(), new.as_bytes());
        assert!(message.contains(cause), "{message}");
    }
    let message = open(FILE).unwrap().0.read(&[0; 81], 1).unwrap_err().to_string();
    assert_eq!(message, "81 tokens are more than the model's 80");
}
