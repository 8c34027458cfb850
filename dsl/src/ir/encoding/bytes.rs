//! An encoding as bytes, in which it travels from the derive to the quantizer.

use super::{
    CodeWriter, CodebookWriter, Digits, Encoding, IndexWriter, Move, Parameter, Parity, Shared,
    Slot, Table, Term, Values,
};
use crate::ir::numerics::{Codebook, Computed};
use crate::ir::wire::{Wire, structs};

impl Wire for Values {
    fn put(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Table(table) => (0u32, table.clone()).put(bytes),
            Self::Float(format) => (1u32, *format).put(bytes),
            Self::Reciprocal(format) => (2u32, *format).put(bytes),
            Self::Integer(min, max) => (3u32, (*min, *max)).put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match u32::take(bytes)? {
            0 => Wire::take(bytes).map(Self::Table),
            1 => Wire::take(bytes).map(Self::Float),
            2 => Wire::take(bytes).map(Self::Reciprocal),
            _ => Wire::take(bytes).map(|(min, max)| Self::Integer(min, max)),
        }
    }
}

impl Wire for CodeWriter {
    fn put(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::Stored => 0u32.put(bytes),
            Self::WithParities(all) => (3u32, all.clone()).put(bytes),
            Self::Digits(digits) => (1u32, digits.clone()).put(bytes),
            Self::Codebooks(all, levels) => (2u32, (all.clone(), levels.clone())).put(bytes),
            Self::Computed(one, levels) => (4u32, (one.clone(), levels.clone())).put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        match u32::take(bytes)? {
            0 => Some(Self::Stored),
            1 => Wire::take(bytes).map(Self::Digits),
            3 => Wire::take(bytes).map(Self::WithParities),
            4 => Wire::take(bytes).map(|(one, levels)| Self::Computed(one, levels)),
            _ => Wire::take(bytes).map(|(all, levels)| Self::Codebooks(all, levels)),
        }
    }
}

impl Wire for Computed {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.to_string().into_bytes().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::parse(&String::from_utf8(Wire::take(bytes)?).ok()?)
    }
}

structs! {
    Encoding {
        block, block_bytes, header_bytes, blank, levels, codes, writer, values, parameters, scale,
        zero, offset
    }
    CodebookWriter { codebook, indices }
    IndexWriter { computed, shared_bits, sharing }
    Codebook { dimension, index_bits, width, entries }
    Table { values, patterns }
    Parameter { group, slots }
    Slot { groups, values, moves }
    Term { constant, parameters }
    Move { word, left, right, mask }
    Parity { masks, remainder }
    Digits { patterns, shared }
    Shared { digits, moves }
}
