//! A scheme's reader as data, and the readers of its derived fields as Rust.

use nibblesmith_dsl::front::block::Scheme;
use nibblesmith_dsl::ir::reader::{
    Arithmetic, Batch, Calculation, Gather, LOAD_BYTES, Move, Reader,
};
use nibblesmith_dsl::ir::types::Number;
use nibblesmith_dsl::ir::wire::Wire;
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};

use crate::compiler::Runtime;

/// A batch with more moves becomes a loop over a table, which compiles far faster.
const MAX_UNROLLED_MOVES: usize = 512;

pub(crate) fn function(scheme: &Scheme) -> TokenStream {
    let (steps, header_bytes) =
        (Literal::byte_string(&scheme.reader().to_bytes()), scheme.header_bytes());
    // Naming the files makes Cargo rebuild when they change.
    let files = scheme.files().iter().filter_map(|path| path.to_str());
    quote! {
        const HEADER_BYTES: usize = #header_bytes;

        fn reader() -> &'static #Runtime::internal::BlockReader {
            #(const _: &[u8] = ::core::include_bytes!(#files);)*
            static READER: ::std::sync::OnceLock<#Runtime::internal::BlockReader> =
                ::std::sync::OnceLock::new();
            let numerics = <Self as #Runtime::Scheme>::NUMERICS;
            #Runtime::internal::BlockReader::derived(&READER, #steps, numerics, #header_bytes)
        }
    }
}

pub(crate) fn stub() -> TokenStream {
    quote! {
        fn reader() -> &'static #Runtime::internal::BlockReader { ::core::unreachable!() }
    }
}

/// Statements that fill the array `words` from `block`, which has no digits.
pub(crate) fn body(reader: &Reader) -> TokenStream {
    let bytes = reader.bytes;
    let padding = (bytes < LOAD_BYTES).then(|| {
        let padded =
            (0..LOAD_BYTES).map(|at| if at < bytes { quote!(block[#at]) } else { quote!(0) });
        quote!(let block = &[#(#padded),*];)
    });
    let batches = reader.batches.iter().map(batch);
    quote! {
        use #Runtime::internal::load_u32 as load;
        let block = block.first_chunk::<#bytes>().expect("a whole block");
        #padding
        #(#batches)*
    }
}

fn batch(batch: &Batch) -> TokenStream {
    let inputs = batch.words[0].inputs.len();
    let value = calculation(&batch.calculation);
    let value = match &batch.calculation {
        Calculation::Copy { .. } => value,
        float if float.is_float() => quote!(f32::to_bits(#value)),
        _ => quote!(#value as u32),
    };
    let parameter = if inputs == 0 { quote!(_) } else { quote!(inputs) };
    let gathers = || batch.words.iter().flat_map(|word| &word.inputs);
    let stores = if gathers().map(|gather| gather.moves.len()).sum::<usize>() > MAX_UNROLLED_MOVES {
        looped(batch, gathers().map(|gather| gather.moves.len()).max().unwrap_or(0))
    } else {
        unrolled(batch)
    };
    quote! {{
        #[inline(always)]
        fn calculate(#parameter: [u32; #inputs]) -> u32 { #value }
        #stores
    }}
}

fn unrolled(batch: &Batch) -> TokenStream {
    let store = batch.words.iter().map(|word| {
        let (index, inputs) = (word.index, word.inputs.iter().map(gather));
        quote!(words[#index] = calculate([#(#inputs),*]);)
    });
    store.collect()
}

fn gather(gather: &Gather) -> TokenStream {
    let moves = gather.moves.iter().map(|&Move { byte, shift, mask }| {
        let distance = shift.unsigned_abs();
        match shift {
            0 => quote!((load(block, #byte) & #mask)),
            1.. => quote!(((load(block, #byte) >> #distance) & #mask)),
            ..0 => quote!(((load(block, #byte) << #distance) & #mask)),
        }
    });
    match gather.flip {
        0 => quote!(#(#moves)^*),
        flip => quote!(#(#moves)^* ^ #flip),
    }
}

/// Each row of the table is a word's index, then for each input its flip and `moves` moves.
fn looped(batch: &Batch, moves: usize) -> TokenStream {
    let mut table = Vec::new();
    for word in &batch.words {
        table.push(word.index as u32);
        for gather in &word.inputs {
            table.push(gather.flip);
            for place in 0..moves {
                let Move { byte, shift, mask } =
                    gather.moves.get(place).copied().unwrap_or_default();
                table.extend([byte as u32, shift.rem_euclid(32) as u32, mask]);
            }
        }
    }
    let (length, row_length) = (table.len(), table.len() / batch.words.len());
    let input_length = 1 + 3 * moves;
    let table = table.into_iter().map(Literal::u32_unsuffixed);
    quote! {
        static ROWS: [u32; #length] = [#(#table),*];
        for row in ROWS.chunks_exact(#row_length) {
            words[row[0] as usize] = calculate(::core::array::from_fn(|input| {
                let gather = &row[1 + input * #input_length..][..#input_length];
                gather[1..].chunks_exact(3).fold(gather[0], |bits, step| {
                    bits ^ (load(block, step[0] as usize).rotate_right(step[1]) & step[2])
                })
            }));
        }
    }
}

/// An expression of `inputs` that needs no parentheses around it.
fn calculation(step: &Calculation) -> TokenStream {
    match step {
        Calculation::Copy { flip } => quote!((inputs[0] ^ #flip)),
        Calculation::Constant(value) => number(*value),
        Calculation::Unsigned { input } => quote!((inputs[#input] as i64)),
        Calculation::Signed { input, width } => {
            let unused = u32::BITS - width;
            quote!((((inputs[#input] << #unused) as i32 >> #unused) as i64))
        }
        Calculation::Float { input, format } if format.bytes() == 4 => {
            quote!(f32::from_bits(inputs[#input]))
        }
        Calculation::Float { input, format } => {
            let ty = format_ident!("{}", format.name());
            quote!(#Runtime::#ty::from_bits(inputs[#input] as u16).to_f32_const())
        }
        Calculation::Lookup { inputs, table } => {
            let index = inputs.iter().rev().fold(
                quote!(0u32),
                |higher, (input, width)| quote!(((#higher << #width) | inputs[#input])),
            );
            let ty = if step.is_float() { quote!(f32) } else { quote!(i64) };
            let (length, entries) = (table.len(), table.iter().copied().map(number));
            quote!(({
                static TABLE: [#ty; #length] = [#(#entries),*];
                TABLE[#index as usize % #length]
            }))
        }
        Calculation::ToFloat(inner) => {
            let inner = calculation(inner);
            quote!((#inner as f32))
        }
        Calculation::Negate(inner) => {
            let inner = calculation(inner);
            quote!((-#inner))
        }
        Calculation::Arithmetic(op, operands) => {
            let [left, right] = operands.each_ref().map(calculation);
            match op {
                Arithmetic::Add => quote!((#left + #right)),
                Arithmetic::Subtract => quote!((#left - #right)),
                Arithmetic::Multiply => quote!((#left * #right)),
                Arithmetic::Divide => quote!((#left / #right)),
            }
        }
        Calculation::Select(parts) => {
            let [condition, then, otherwise] = parts.each_ref().map(calculation);
            quote!((if #condition != 0 { #then } else { #otherwise }))
        }
    }
}

fn number(value: Number) -> TokenStream {
    match value {
        Number::Integer(value) => {
            let value = value as i64;
            quote!((#value))
        }
        Number::Float(value) => {
            let bits = value.to_bits();
            quote!(f32::from_bits(#bits))
        }
    }
}
