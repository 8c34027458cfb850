//! SmolLM's tokenizer: GPT-2's byte-pair encoding, with each digit on its own.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use nibblesmith::gguf::Gguf;

pub struct Tokenizer {
    /// The bytes of each token.
    pieces: Vec<Vec<u8>>,
    tokens: HashMap<Vec<u8>, usize>,
    /// Of all the neighbours in a word, those with the lowest rank merge first.
    ranks: HashMap<[Vec<u8>; 2], usize>,
    /// The token that ends a text.
    pub end: usize,
}

impl Tokenizer {
    pub fn load(file: &Gguf) -> Result<Self> {
        for (key, known) in [("tokenizer.ggml.model", "gpt2"), ("tokenizer.ggml.pre", "smollm")] {
            let found: &str = file.get(key)?;
            ensure!(found == known, "{key} is {found}, and this example knows only {known}");
        }
        let adds_start = file.get("tokenizer.ggml.add_bos_token").unwrap_or(false);
        ensure!(!adds_start, "it starts each text with a token, and this example does not");

        let alphabet = alphabet();
        let bytes = |text: &str| -> Result<Vec<u8>> {
            let bytes = text.chars().map(|letter| alphabet.get(&letter).copied());
            bytes.collect::<Option<_>>().with_context(|| format!("{text:?} spells no bytes"))
        };
        let pieces = file.get::<&[String]>("tokenizer.ggml.tokens")?.iter().map(|text| bytes(text));
        let pieces = pieces.collect::<Result<Vec<_>>>()?;
        let mut ranks = HashMap::new();
        for (rank, merge) in file.get::<&[String]>("tokenizer.ggml.merges")?.iter().enumerate() {
            let (a, b) = merge.split_once(' ').with_context(|| format!("{merge:?} is no pair"))?;
            ranks.insert([bytes(a)?, bytes(b)?], rank);
        }
        let end = file.get("tokenizer.ggml.eos_token_id")?;
        Ok(Self { tokens: pieces.iter().cloned().zip(0..).collect(), pieces, ranks, end })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<usize>> {
        let mut tokens = Vec::new();
        for word in words(text) {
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

    /// A token's bytes may be only part of a character.
    pub fn decode(&self, token: usize) -> &[u8] {
        &self.pieces[token]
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
fn words(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for stretch in text.split_inclusive(char::is_numeric) {
        let mut rest = stretch.trim_end_matches(char::is_numeric);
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

/// A contraction, or letters, or punctuation, each of the two with one space before it; or blanks.
fn first_word_length(text: &str) -> usize {
    let contractions = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"];
    if let Some(contraction) = contractions.iter().find(|ending| text.starts_with(**ending)) {
        return contraction.len();
    }
    let is_punctuation = |letter: char| !letter.is_alphabetic() && !letter.is_whitespace();
    let body = text.strip_prefix(' ').unwrap_or(text);
    for kind in [char::is_alphabetic, is_punctuation] {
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
        assert_eq!(words(&expected.concat()), expected);
        assert_eq!(words("a\u{3000}\u{3000}b "), ["a", "\u{3000}", "\u{3000}", "b", " "]);
    }
}
