//! `#[derive(Scheme)]` on a struct that borrows tensors. It writes the declaration down as data.

use nibblesmith_dsl::front::tensor::parse_tensors;
use nibblesmith_dsl::ir::formula::{Kind, Table};
use nibblesmith_dsl::ir::tensor::{Checkpoint, Declaration, Dimension, Expr, Member, Unpacked};
use nibblesmith_dsl::ir::types::{Number, Type};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput};

use super::{callback, identity};
use crate::compiler::Runtime;

/// What a tensor scheme hands to kernels starts with this line. Each case follows on one of its
/// own, as `width=4 block=32|numerics`.
pub(crate) const CASES: &str = "cases\n";

pub(crate) fn derive(input: &DeriveInput) -> TokenStream {
    let (items, cases, error) = match parse_tensors(input) {
        Ok(it) => (items(input, &it), cases(&it), None),
        Err(error) => (stub(), String::new(), Some(error.into_compile_error())),
    };
    let (ident, lifetime) =
        (&input.ident, input.generics.lifetimes().next().map(|it| &it.lifetime));
    let (name, cases) = (ident.unraw().to_string(), format!("{CASES}{cases}"));
    let (callback, identity) = (callback(input, &name, &cases), identity(&name, &cases));
    let claim = option(Some(quote!(<#ident<'static> as #Runtime::TensorScheme>::declaration)));
    let implementation = (input.generics.params.len() == 1).then(|| {
        quote! {
            const _: () = {
                use #Runtime::internal::tensor as __tensor;

                #[automatically_derived]
                impl<#lifetime> #Runtime::TensorScheme<#lifetime> for #ident<#lifetime> {
                    type Lent<'__lent> = #ident<'__lent>;
                    #items
                }

                #[diagnostic::do_not_recommend]
                impl #Runtime::internal::AnyScheme for #ident<'_> {
                    const IDENTITY: ::core::primitive::u64 = #identity;
                    const CLAIM: ::core::option::Option<#Runtime::internal::Declare> = #claim;
                }
            };
        }
    });
    quote!(#error #implementation #callback)
}

fn cases(declaration: &Declaration) -> String {
    let line = |case| {
        let labels =
            declaration.labels(case).into_iter().map(|(key, value)| format!("{key}={value}"));
        format!("{}|{}\n", labels.collect::<Vec<_>>().join(" "), case.numerics)
    };
    declaration.cases.iter().map(line).collect()
}

fn items(input: &DeriveInput, declaration: &Declaration) -> TokenStream {
    let Data::Struct(data) = &input.data else { unreachable!("a scheme is a struct") };
    let fields: Vec<_> = data.fields.members().collect();
    let (indices, lifetime) =
        (0..fields.len(), input.generics.lifetimes().map(|it| &it.lifetime).next());
    let Declaration { name, members, tables, unpacked, group, value, blocks, texts, .. } =
        declaration;
    let (members, tables) = (members.iter().map(member), tables.iter().map(table));
    let (unpacked, group, value) = (unpacked.iter().map(field), expr(group), expr(value));
    let checkpoint = option(declaration.checkpoint.as_ref().map(checkpoint));
    quote! {
        // Inline, and no `LazyLock`, so that only the programs that use a scheme compile this.
        #[inline]
        fn declaration() -> &'static __tensor::Declaration {
            static DECLARATION: ::std::sync::OnceLock<__tensor::Declaration> = ::std::sync::OnceLock::new();
            DECLARATION.get_or_init(|| {
                let declaration = __tensor::Declaration {
                    name: #name.into(),
                    members: ::std::vec![#(#members),*],
                    tables: ::std::vec![#(#tables),*],
                    unpacked: ::std::vec![#(#unpacked),*],
                    group: #group,
                    value: #value,
                    blocks: ::std::vec![#(#blocks),*],
                    texts: [#(#texts),*].map(::std::string::String::from).into(),
                    checkpoint: #checkpoint,
                    cases: ::std::vec![],
                };
                declaration.lower().expect("the derive has lowered it before")
            })
        }

        #[inline]
        fn values(&self) -> ::std::vec::Vec<__tensor::Value<#lifetime>> {
            ::std::vec![#(__tensor::FieldType::value(&self.#fields)),*]
        }

        #[inline]
        fn from_values(values: &[__tensor::Value<#lifetime>]) -> Self {
            Self { #(#fields: __tensor::FieldType::from_value(values[#indices])),* }
        }
    }
}

/// Keeps the users of a wrong scheme from adding errors of their own.
fn stub() -> TokenStream {
    quote! {
        fn declaration() -> &'static __tensor::Declaration { ::core::unreachable!() }
        fn values(&self) -> ::std::vec::Vec<__tensor::Value<'static>> { ::core::unreachable!() }
        fn from_values(_: &[__tensor::Value]) -> Self { ::core::unreachable!() }
    }
}

fn member(Member { name, ty: element, shape, is_optional, one_of }: &Member) -> TokenStream {
    let dimension = |Dimension { length, may_be_one }: &Dimension| {
        let length = expr(length);
        quote!(__tensor::Dimension { length: #length, may_be_one: #may_be_one })
    };
    let (ty, shape) = (option(element.map(ty)), shape.iter().map(dimension));
    quote!(__tensor::Member {
        name: #name.into(),
        ty: #ty,
        shape: ::std::vec![#(#shape),*],
        is_optional: #is_optional,
        one_of: ::std::vec![#(#one_of),*],
    })
}

fn checkpoint(claim: &Checkpoint) -> TokenStream {
    let Checkpoint { quant_method, sources, ignored, vectors, hadamard } = claim;
    let vectors = vectors.iter().map(|name| option(name.as_ref().map(|name| quote!(#name.into()))));
    let hadamard = hadamard.iter().map(|block| option(block.map(|block| quote!(#block))));
    let quant_method = option(quant_method.as_ref().map(|method| quote!(#method.into())));
    let sources = sources.iter().map(|(field, source)| quote!((#field.into(), #source.into())));
    quote!(__tensor::Checkpoint {
        quant_method: #quant_method,
        sources: ::std::vec![#(#sources),*],
        ignored: ::std::vec![#(#ignored.into()),*],
        vectors: [#(#vectors),*],
        hadamard: [#(#hadamard),*],
    })
}

fn table(Table { name, is_float, shape, entries }: &Table) -> TokenStream {
    let entries = entries.iter().copied().map(number);
    quote!(__tensor::Table {
        name: #name.into(),
        is_float: #is_float,
        shape: ::std::vec![#(#shape),*],
        entries: const { &[#(#entries),*] }.into(),
    })
}

fn field(Unpacked { ty: declared, width, formula }: &Unpacked) -> TokenStream {
    let (ty, width, formula) = (ty(*declared), option(width.as_ref().map(expr)), expr(formula));
    quote!(__tensor::Unpacked { ty: #ty, width: #width, formula: #formula })
}

fn expr(Expr { kind, operands, is_float, origin }: &Expr) -> TokenStream {
    let kind = match *kind {
        Kind::Literal(value) => {
            let value = number(value);
            quote!(Literal(#value))
        }
        Kind::Variable(variable) => {
            let variable = format_ident!("{}", format!("{variable:?}"));
            quote!(Variable(__tensor::Variable::#variable))
        }
        Kind::Binary(op) => {
            let op = format_ident!("{}", format!("{op:?}"));
            quote!(Binary(__tensor::Op::#op))
        }
        numbered => format!("{numbered:?}").parse().expect("the other kinds hold only integers"),
    };
    let (operands, origin) = (operands.iter().map(expr), origin.0);
    quote!(__tensor::Expr::new(__tensor::Kind::#kind, [#(#operands),*].into(), #is_float, __tensor::Origin(#origin)))
}

fn ty(ty: Type) -> TokenStream {
    let name = ty.to_string();
    quote!(__tensor::Type::from_name(#name).expect("a type's own name"))
}

fn number(value: Number) -> TokenStream {
    match value {
        Number::Integer(value) => quote!(__tensor::Number::Integer(#value)),
        Number::Float(value) => {
            let bits = value.to_bits();
            quote!(__tensor::Number::Float(f32::from_bits(#bits)))
        }
    }
}

fn option(value: Option<TokenStream>) -> TokenStream {
    value.map_or(
        quote!(::core::option::Option::None),
        |value| quote!(::core::option::Option::Some(#value)),
    )
}
