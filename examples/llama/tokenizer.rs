//! SmolLM's tokenizer: GPT-2's byte-pair encoding, usually with each digit on its own. The spelling of
//! a special token is taken as plain text.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::gguf::Gguf;
use nibblesmith::model::Model;
use serde_json::{Value, from_value, json};

use crate::sizes::check_settings;

pub struct Tokenizer {
    /// The bytes of each token.
    pieces: HashMap<usize, Vec<u8>>,
    tokens: HashMap<Vec<u8>, usize>,
    /// Of all the neighbours in a word, those with the lowest rank merge first.
    ranks: HashMap<[Vec<u8>; 2], usize>,
    splits_digits: bool,
    /// The tokens that end a text.
    pub ends: Vec<usize>,
}

impl Tokenizer {
    pub fn load(file: &Model) -> Result<Self> {
        if let Some(gguf) = file.gguf() {
            return Self::from_gguf(gguf);
        }
        let ends = &file.config().context("it has no config.json")?["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), |list| list);
        let ends = ends.iter().filter_map(Value::as_u64).map(|end| end as usize).collect();
        let path = file.folder().join("tokenizer.json");
        let read = || Self::from_json(serde_json::from_slice(&std::fs::read(&path)?)?, ends);
        read().with_context(|| path.display().to_string())
    }

    fn from_gguf(file: &Gguf) -> Result<Self> {
        for (key, known) in [("tokenizer.ggml.model", "gpt2"), ("tokenizer.ggml.pre", "smollm")] {
            let found: &str = file.get(key)?;
            ensure!(found == known, "{key} is {found}, and this example knows only {known}");
        }
        let adds_start = file.get("tokenizer.ggml.add_bos_token").unwrap_or(false);
        ensure!(!adds_start, "it starts each text with a token, and this example does not");
        let tokens = file.get::<&[String]>("tokenizer.ggml.tokens")?.iter().cloned().zip(0..);
        let ends = vec![file.get("tokenizer.ggml.eos_token_id")?];
        Self::new(tokens, file.get("tokenizer.ggml.merges")?, true, ends)
    }

    fn from_json(file: Value, ends: Vec<usize>) -> Result<Self> {
        let only_the_text = json!([{ "Sequence": { "id": "A", "type_id": 0 } }]);
        let implemented = json!({
            "normalizer": null,
            "post_processor": { "single": only_the_text, "processors": null, "cls": null },
            "model": {
                "type": "BPE",
                "continuing_subword_prefix": "",
                "end_of_word_suffix": "",
                "byte_fallback": false,
                "ignore_merges": false,
            },
        });
        check_settings("the tokenizer", &file, &implemented)?;
        let splitter = &file["pre_tokenizer"];
        let steps = splitter["pretokenizers"].as_array();
        let digits = json!({ "type": "Digits", "individual_digits": true });
        let (splits_digits, last) = match steps.map(Vec::as_slice) {
            None if !splitter.is_null() => (false, splitter),
            Some([first, last]) if *first == digits => (true, last),
            _ => bail!("pre_tokenizer is {splitter}, which this example does not implement"),
        };
        let words = json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": true });
        check_settings("pre_tokenizer", last, &words)?;
        for token in file["added_tokens"].as_array().into_iter().flatten() {
            check_settings("an added token", token, &json!({ "special": true }))?;
        }

        let tokens: HashMap<String, usize> = from_value(file["model"]["vocab"].clone())?;
        // Later files have pairs in place of texts with a space.
        let merges = &file["model"]["merges"];
        let merges: Vec<String> = match from_value::<Vec<[String; 2]>>(merges.clone()) {
            Ok(pairs) => pairs.iter().map(|pair| pair.join(" ")).collect(),
            Err(_) => from_value(merges.clone())?,
        };
        Self::new(tokens.into_iter(), &merges, splits_digits, ends)
    }

    fn new(
        tokens: impl Iterator<Item = (String, usize)>,
        merges: &[String],
        splits_digits: bool,
        ends: Vec<usize>,
    ) -> Result<Self> {
        let alphabet = alphabet();
        let bytes = |text: &str| -> Result<Vec<u8>> {
            let bytes = text.chars().map(|letter| alphabet.get(&letter).copied());
            bytes.collect::<Option<_>>().with_context(|| format!("{text:?} spells no bytes"))
        };
        let tokens = tokens.map(|(text, token)| Ok((bytes(&text)?, token)));
        let tokens = tokens.collect::<Result<HashMap<_, _>>>()?;
        let pieces = tokens.iter().map(|(piece, token)| (*token, piece.clone())).collect();
        let mut ranks = HashMap::new();
        for (rank, merge) in merges.iter().enumerate() {
            let (a, b) = merge.split_once(' ').with_context(|| format!("{merge:?} is no pair"))?;
            ranks.insert([bytes(a)?, bytes(b)?], rank);
        }
        Ok(Self { pieces, tokens, ranks, splits_digits, ends })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<usize>> {
        let mut tokens = Vec::new();
        for word in words(text, self.splits_digits) {
            let mut parts: Vec<Vec<u8>> = word.bytes().map(|byte| vec![byte]).collect();
            while let Some(at) = self.next_merge(&parts) {
                let second = parts.remove(at + 1);
                parts[at].extend(second);
            }
            for part in parts {
                let token = self.tokens.get(&part);
                tokens.push(*token.with_context(|| format!("no tokens spell {word:?}"))?);
            }
        }
        Ok(tokens)
    }

    /// A token's bytes may be only part of a character. One that only pads the vocabulary has none.
    pub fn decode(&self, token: usize) -> &[u8] {
        self.pieces.get(&token).map_or(&[], |piece| piece)
    }

    fn next_merge(&self, parts: &[Vec<u8>]) -> Option<usize> {
        let pairs = parts.array_windows::<2>().enumerate();
        pairs.filter_map(|(at, pair)| Some((self.ranks.get(pair)?, at))).min().map(|(_, at)| at)
    }
}

/// The file spells a visible byte as itself, and the others as the letters from U+0100 on.
fn alphabet() -> HashMap<char, u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let visible = (0..=255).filter(is_visible).map(|byte| (char::from(byte), byte));
    visible.chain(('\u{100}'..).zip((0..=255).filter(|byte| !is_visible(byte)))).collect()
}

/// The stretches of `text` that no token crosses.
fn words(text: &str, splits_digits: bool) -> Vec<&str> {
    let stands_alone = |letter: char| splits_digits && letter.is_numeric();
    let mut words = Vec::new();
    for stretch in text.split_inclusive(stands_alone) {
        let mut rest = stretch.trim_end_matches(stands_alone);
        let digit = &stretch[rest.len()..];
        while !rest.is_empty() {
            let word;
            (word, rest) = rest.split_at(first_word_length(rest));
            words.push(word);
        }
        words.extend(Some(digit).filter(|digit| !digit.is_empty()));
    }
    words
}

/// A contraction; or letters, digits or punctuation, each with one space before it; or blanks.
fn first_word_length(text: &str) -> usize {
    let contractions = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"];
    if let Some(contraction) = contractions.iter().find(|ending| text.starts_with(**ending)) {
        return contraction.len();
    }
    let is_punctuation = |letter: char| !letter.is_alphanumeric() && !letter.is_whitespace();
    let body = text.strip_prefix(' ').unwrap_or(text);
    for kind in [char::is_alphabetic, char::is_numeric, is_punctuation] {
        if body.starts_with(kind) {
            return text.len() - body.trim_start_matches(kind).len();
        }
    }
    // The last of several blanks is left for the word that follows.
    let blanks = text.len() - text.trim_start().len();
    let last = text.floor_char_boundary(blanks - 1);
    if blanks < text.len() && last > 0 { last } else { blanks }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_end_where_smollm_ends_them() {
        let expected = ["We", "'ll", " ", " pay", " $", "4", "2", "...", "\n ", " café", "  ", "7"];
        assert_eq!(words(&expected.concat(), true), expected);
        assert_eq!(words("a\u{3000}\u{3000}b ", true), ["a", "\u{3000}", "\u{3000}", "b", " "]);
        assert_eq!(words("a 12b$3", false), ["a", " 12", "b", "$", "3"]);
    }
}
