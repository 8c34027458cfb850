//! The Llama example on tiny models with random weights: a GGUF file from `make_model.py`, and a
//! Transformers folder from `make_checkpoint.py`.

#[cfg(feature = "cuda")]
#[path = "../common/cuda.rs"]
mod driver;

#[path = "../../examples/llama"]
#[expect(dead_code, reason = "decoding is for the example's own `main`")]
mod example {
    pub mod attention;
    pub mod cpu;
    #[cfg(feature = "cuda")]
    pub mod cuda;
    pub mod model;
    pub mod perplexity;
    pub mod sizes;
    pub mod tokenizer;
}

use std::fs;
use std::path::Path;

use anyhow::Result;
use example::{attention, cpu::Cpu, model, perplexity, sizes, tokenizer::Tokenizer};
use model::Llama;
use nibblesmith::formats::{F16, Mlx, Q4_0, Q8_0};
use nibblesmith::{Kernel, model::Model};
use serde_json::{Value, json};

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0, F16], activations = [i8, f32], backends = [cpu, cuda])]
#[tiling(m = 2, n = 16)]
struct Linear;

/// Rounds no activations, so that logits can be compared closely.
#[derive(Kernel)]
#[kernel(weights = [Mlx, F16], backends = [cpu, cuda])]
#[tiling(m = 2, n = 16)]
struct Exact;

const FILE: &[u8] = include_bytes!("tiny.gguf");
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/llama/tiny");

fn load<K: Kernel>(path: impl AsRef<Path>) -> Result<(Cpu, Vec<usize>)> {
    let file = Model::open(path)?;
    let tokens = Tokenizer::load(&file)?.encode(include_str!("text.txt").trim_end())?;
    Ok((Cpu::load(&file, |name| Ok(K::load(&file, name)?))?, tokens))
}

fn open(bytes: &[u8]) -> Result<(Cpu, Vec<usize>)> {
    let path = tempfile::Builder::new().suffix(".gguf").tempfile()?;
    fs::write(&path, bytes)?;
    load::<Linear>(path.path())
}

/// No logit is off by more than `bound` times their root mean square.
#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32], bound: f32) {
    assert_eq!(ours.len(), theirs.len());
    let size = (theirs.iter().map(|it| it * it).sum::<f32>() / theirs.len() as f32).sqrt();
    let errors = ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs() / size);
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(worst < bound, "a logit is off by {worst}");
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
        ("block_count\x04\0\0\0\x02", "block_count\x04\0\0\0\x03", "blk.2."),
        ("count_kv\x04\0\0\0\x02", "count_kv\x04\0\0\0\x04", "[32, 64], but should be [64, 64]"),
    ] {
        let message = refusal(old.as_bytes(), new.as_bytes());
        assert!(message.contains(cause), "{message}");
    }
    let message = open(FILE).unwrap().0.read(&[0; 81], 1).unwrap_err().to_string();
    assert_eq!(message, "81 tokens are more than the model's 80");
}

#[test]
fn a_checkpoint_gives_the_tokens_and_logits_of_transformers() {
    let theirs = include_bytes!("transformers.safetensors");
    let theirs = safetensors::SafeTensors::deserialize(theirs).unwrap();
    let words = |name| theirs.tensor(name).unwrap().data().as_chunks::<4>().0.to_vec().into_iter();
    let (mut model, tokens) = load::<Exact>(FOLDER).unwrap();
    assert_eq!(tokens, Vec::from_iter(words("tokens").map(|it| u32::from_le_bytes(it) as usize)));
    let logits = Vec::from_iter(words("logits").map(f32::from_le_bytes));
    assert_close(&model.read(&tokens, logits.len() / model.vocabulary()).unwrap(), &logits, 1e-4);
}

#[test]
fn a_setting_that_it_lacks_is_refused_with_the_cause() {
    let with = |name: &str, pointer: &str, value: Value| {
        let folder = tempfile::tempdir().unwrap();
        for file in fs::read_dir(FOLDER).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let path = folder.path().join(format!("{name}.json"));
        let mut settings: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        settings.pointer_mut(parent).unwrap()[key] = value;
        fs::write(path, settings.to_string()).unwrap();
        format!("{:#}", load::<Exact>(folder.path()).err().expect(pointer))
    };
    for (name, pointer, value, cause) in [
        ("config", "/model_type", json!("qwen2"), "its architecture is \"qwen2\""),
        ("config", "/rope_parameters/rope_type", json!("llama3"), "rope_type is \"llama3\""),
        ("config", "/rope_scaling", json!({ "type": "linear", "factor": 2 }), "\"linear\""),
        ("config", "/rope_parameters/rope_theta", json!("large"), "not above 0"),
        ("config", "/partial_rotary_factor", json!(0.5), "partial_rotary_factor is 0.5"),
        ("config", "/attention_bias", json!(true), "attention_bias is true"),
        ("config", "/hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("config", "/head_dim", json!(32), "they rotate 32 channels each"),
        ("config", "/num_attention_heads", json!(0), "num_attention_heads is 0, not a count"),
        ("config", "/num_hidden_layers", json!(1), "has the tensor model.layers.1."),
        ("config", "/vocab_size", json!(97), "[96, 64], but should be [97, 64]"),
        ("config", "/tie_word_embeddings", json!(false), "no matrix lm_head.weight"),
        ("config", "/quantization/bits", json!(8), "cannot use model."),
        ("tokenizer", "/model/type", json!("Unigram"), "type is \"Unigram\""),
        ("tokenizer", "/normalizer", json!({ "type": "NFC" }), "NFC"),
        ("tokenizer", "/pre_tokenizer", json!({ "type": "Metaspace" }), "Metaspace"),
        ("tokenizer", "/pre_tokenizer/pretokenizers/0/type", json!("Split"), "Split"),
        ("tokenizer", "/post_processor", json!({ "single": [{ "SpecialToken": {} }] }), "Special"),
    ] {
        let message = with(name, pointer, value);
        assert!(message.contains(cause), "{message}");
    }
}

/// On the GPU if there is one, and else on the emulator.
#[cfg(feature = "cuda")]
#[test]
fn one_cuda_graph_gives_the_logits_of_the_cpu_for_every_token() {
    fn compare<K: Kernel>(path: &str, length: usize, bound: f32) -> Result<()> {
        let (mut cpu, text) = load::<K>(path)?;
        let tokens = text.repeat(2);
        let mut gpu = example::cuda::Cuda::load::<K>(&Model::open(path)?, length)?;
        for pieces in [[0..3, 3..length], [5..6, 6..9]] {
            for piece in pieces.map(|piece| &tokens[piece]) {
                let predictions = piece.len().div_ceil(2);
                assert_close(&gpu.read(piece, predictions)?, &cpu.read(piece, predictions)?, bound);
            }
            cpu.forget();
            gpu.forget();
        }
        let message = gpu.read(&tokens[..length + 1], 1).unwrap_err().to_string();
        assert!(message.contains("there is room for"), "{message}");
        Ok(())
    }

    if driver::device().is_some() {
        // More tokens than a block of attention has threads.
        compare::<Exact>(FOLDER, 130, 1e-3).unwrap();
        // An activation that rounds the other way moves by 1/127 of its block's largest.
        compare::<Linear>(&format!("{FOLDER}.gguf"), 12, 0.1).unwrap();
    }
}
