//! The arithmetic that gives a block's scales, zeros and offsets, for several blocks side by side.

use std::array::from_fn;

use nibblesmith_dsl::ir::reader::{Arithmetic, Calculation, Gather, Move, Reader};

/// The words of a reader that has no expansions, as that of a derived field. It is slow.
pub fn read_words(reader: &Reader, block: &[u8]) -> Vec<u32> {
    let moved = |&Move { byte, shift, mask }: &Move| {
        let loaded = u32::from_le_bytes(from_fn(|at| block.get(byte + at).copied().unwrap_or(0)));
        mask & if shift < 0 { loaded << -shift } else { loaded >> shift }
    };
    let gather =
        |input: &Gather| [input.moves.iter().fold(0, |it, at| it | moved(at)) ^ input.flip];
    let mut words = vec![0; reader.words];
    for batch in &reader.batches {
        for target in &batch.words {
            let inputs = Vec::from_iter(target.inputs.iter().map(gather));
            [words[target.index]] = word(&batch.calculation, &inputs);
        }
    }
    words
}

/// The word of a record: an integer in two's complement, or the bits of a float.
pub(super) fn word<const LANES: usize>(
    step: &Calculation,
    inputs: &[[u32; LANES]],
) -> [u32; LANES] {
    match step.is_float() {
        true => floats(step, inputs).map(f32::to_bits),
        false => integers(step, inputs).map(|value| value as u32),
    }
}

fn integers<const LANES: usize>(step: &Calculation, inputs: &[[u32; LANES]]) -> [i64; LANES] {
    match step {
        Calculation::Copy { flip } => inputs[0].map(|bits| (bits ^ flip).into()),
        Calculation::Constant(value) => [value.integer() as i64; LANES],
        Calculation::Unsigned { input } => inputs[*input].map(i64::from),
        Calculation::Signed { input, width } => {
            let unused = u32::BITS - width;
            inputs[*input].map(|bits| ((bits << unused) as i32 >> unused).into())
        }
        Calculation::Lookup { inputs: parts, table } => {
            indices(parts, inputs).map(|index| table[index as usize].integer() as i64)
        }
        Calculation::Negate(inner) => integers(inner, inputs).map(i64::wrapping_neg),
        Calculation::Arithmetic(op, operands) => {
            let [a, b] = operands.each_ref().map(|operand| integers(operand, inputs));
            match op {
                Arithmetic::Add => from_fn(|lane| a[lane].wrapping_add(b[lane])),
                Arithmetic::Subtract => from_fn(|lane| a[lane].wrapping_sub(b[lane])),
                Arithmetic::Multiply => from_fn(|lane| a[lane].wrapping_mul(b[lane])),
                Arithmetic::Divide => unreachable!("only floats are divided"),
            }
        }
        Calculation::Select(parts) => select(parts, inputs, integers),
        Calculation::Float { .. } | Calculation::ToFloat(_) => unreachable!("these give floats"),
    }
}

fn floats<const LANES: usize>(step: &Calculation, inputs: &[[u32; LANES]]) -> [f32; LANES] {
    match step {
        Calculation::Constant(value) => [value.to_f32(); LANES],
        Calculation::Float { input, format } => inputs[*input].map(|bits| format.value(bits)),
        Calculation::Lookup { inputs: parts, table } => {
            indices(parts, inputs).map(|index| table[index as usize].to_f32())
        }
        Calculation::ToFloat(inner) => integers(inner, inputs).map(|value| value as f32),
        Calculation::Negate(inner) => floats(inner, inputs).map(|value| -value),
        Calculation::Arithmetic(op, operands) => {
            let [a, b] = operands.each_ref().map(|operand| floats(operand, inputs));
            match op {
                Arithmetic::Add => from_fn(|lane| a[lane] + b[lane]),
                Arithmetic::Subtract => from_fn(|lane| a[lane] - b[lane]),
                Arithmetic::Multiply => from_fn(|lane| a[lane] * b[lane]),
                Arithmetic::Divide => from_fn(|lane| a[lane] / b[lane]),
            }
        }
        Calculation::Select(parts) => select(parts, inputs, floats),
        Calculation::Copy { .. } | Calculation::Unsigned { .. } | Calculation::Signed { .. } => {
            unreachable!("these give integers")
        }
    }
}

fn indices<const LANES: usize>(parts: &[(usize, u32)], inputs: &[[u32; LANES]]) -> [u32; LANES] {
    parts.iter().rfold([0; LANES], |high, &(input, width)| {
        from_fn(|lane| high[lane] << width | inputs[input][lane])
    })
}

fn select<T: Copy, const LANES: usize>(
    [condition, then, otherwise]: &[Calculation; 3],
    inputs: &[[u32; LANES]],
    values: fn(&Calculation, &[[u32; LANES]]) -> [T; LANES],
) -> [T; LANES] {
    let (holds, then, otherwise) =
        (integers(condition, inputs), values(then, inputs), values(otherwise, inputs));
    from_fn(|lane| if holds[lane] != 0 { then[lane] } else { otherwise[lane] })
}
