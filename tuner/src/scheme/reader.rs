//! Runs the reader of a scheme that was not compiled into this program.

use nibblesmith_dsl::front::block::reader::{
    Arithmetic, Calculation, CodeReader, CodebookReader, Expansion, Gather, LOAD_BYTES, Move,
    Number, Reader,
};
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::Words;

/// Does what the derive's `Scheme::read` does, into a whole record.
pub fn read(reader: &Reader, block: &[u8], lane: usize, words: &mut [Words]) {
    let mut bytes = block.to_vec();
    match &reader.codes {
        CodeReader::Stored => {}
        CodeReader::Digits(all) => bytes.extend(all.iter().flat_map(|it| digits(it, block))),
        CodeReader::Codebooks(all) => look_up(all, block, lane, words),
    }
    for batch in &reader.batches {
        for word in &batch.words {
            let input = |index: usize| gather(&word.inputs[index], &bytes);
            words[word.index][lane] = match calculate(&batch.calculation, &input) {
                Number::Integer(value) => value as u32,
                Number::Float(value) => value.to_bits(),
            };
        }
    }
}

fn digits(Expansion { rows, shared, digits }: &Expansion, block: &[u8]) -> Vec<u8> {
    digits
        .iter()
        .map(|&(field, place)| rows[gather(&shared[field], block) as usize][place])
        .collect()
}

fn look_up(codebooks: &[CodebookReader], block: &[u8], lane: usize, words: &mut [Words]) {
    for (place, codebook) in codebooks.iter().enumerate() {
        for (run, index) in codebook.indices.iter().map(|index| gather(index, block)).enumerate() {
            words[codebook.first_word + run][lane] = index;
            let row = &codebook.rows[index as usize * codebook.dimension..][..codebook.dimension];
            for (word, quad) in
                words[run * codebook.dimension / QUAD..].iter_mut().zip(row.as_chunks().0)
            {
                word[lane] = u32::from_le_bytes(*quad) | if place == 0 { 0 } else { word[lane] };
            }
        }
    }
}

fn gather(Gather { moves, flip }: &Gather, bytes: &[u8]) -> u32 {
    moves.iter().fold(*flip, |bits, &Move { byte, shift, mask }| {
        let word: [u8; LOAD_BYTES] =
            std::array::from_fn(|at| bytes.get(byte + at).copied().unwrap_or(0));
        bits ^ u32::from_le_bytes(word).rotate_right(shift.rem_euclid(32) as u32) & mask
    })
}

fn calculate(step: &Calculation, read: &dyn Fn(usize) -> u32) -> Number {
    use Number::{Float, Integer};

    match step {
        Calculation::Copy { flip } => Integer((read(0) ^ flip).into()),
        Calculation::Constant(value) => *value,
        Calculation::Unsigned { input } => Integer(read(*input).into()),
        Calculation::Signed { input, width } => {
            let unused = u32::BITS - width;
            Integer(((read(*input) << unused) as i32 >> unused).into())
        }
        Calculation::Float { input, format } => Float(format.value(read(*input))),
        Calculation::Lookup { inputs, table } => {
            let index = inputs.iter().rfold(0, |high, &(input, width)| high << width | read(input));
            table[index as usize % table.len()]
        }
        Calculation::ToFloat(inner) => match calculate(inner, read) {
            Integer(value) => Float(value as f32),
            float => float,
        },
        Calculation::Negate(inner) => match calculate(inner, read) {
            Integer(value) => Integer(-value),
            Float(value) => Float(-value),
        },
        Calculation::Arithmetic(op, operands) => {
            match (op, operands.each_ref().map(|operand| calculate(operand, read))) {
                (Arithmetic::Add, [Integer(a), Integer(b)]) => Integer(a + b),
                (Arithmetic::Subtract, [Integer(a), Integer(b)]) => Integer(a - b),
                (Arithmetic::Multiply, [Integer(a), Integer(b)]) => Integer(a * b),
                (Arithmetic::Add, [Float(a), Float(b)]) => Float(a + b),
                (Arithmetic::Subtract, [Float(a), Float(b)]) => Float(a - b),
                (Arithmetic::Multiply, [Float(a), Float(b)]) => Float(a * b),
                (Arithmetic::Divide, [Float(a), Float(b)]) => Float(a / b),
                _ => unreachable!("operands are of one kind, and only floats are divided"),
            }
        }
        Calculation::Select(parts) => {
            let is_met = calculate(&parts[0], read) != Integer(0);
            calculate(&parts[if is_met { 1 } else { 2 }], read)
        }
    }
}
