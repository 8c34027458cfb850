//! What a scheme gives the quantizer: its encoding, and the code that fills in derived fields.

use nibblesmith_dsl::front::block::{Derived, Scheme};
use nibblesmith_dsl::ir::wire::Wire;
use proc_macro2::{Literal, TokenStream};
use quote::{format_ident, quote};

use super::reader;
use crate::compiler::Runtime;

pub(crate) fn items(scheme: &Scheme) -> TokenStream {
    let encoding = Literal::byte_string(&scheme.encoding().to_bytes());
    let fields = scheme.derived().iter().map(fill);
    let derive = (!scheme.derived().is_empty()).then(|| {
        quote! {
            const DERIVE: ::core::option::Option<fn(&mut [u8])> =
                ::core::option::Option::Some(|block| { #(#fields)* });
        }
    });
    quote! {
        const ENCODING: &'static [u8] = #encoding;
        #derive
    }
}

pub(crate) fn stub() -> TokenStream {
    quote! {
        const ENCODING: &'static [u8] = &[];
    }
}

fn fill(Derived { offset, bytes, format, reader }: &Derived) -> TokenStream {
    let (count, body) = (reader.words, reader::body(reader));
    let value = match format {
        None => quote!(word),
        Some(format) if format.bytes() == 4 => {
            quote!(f32::from_bits(word).clamp(f32::MIN, f32::MAX))
        }
        Some(format) => {
            let ty = format_ident!("{}", format.name());
            quote!({
                let max = #Runtime::#ty::MAX.to_f32_const();
                #Runtime::#ty::from_f32_const(f32::from_bits(word).clamp(-max, max))
            })
        }
    };
    quote! {{
        let mut words = [0u32; #count];
        {
            #body
        }
        for (stored, word) in block[#offset..].chunks_exact_mut(#bytes).zip(words) {
            stored.copy_from_slice(&#value.to_le_bytes()[..#bytes]);
        }
    }}
}
