//! Launch parameters. One table, from [`parameters!`], gives the words of a launch and the struct
//! that CUDA or WGSL reads them as, so the two cannot disagree.

use std::fmt::{self, Display};

use super::Backend;

/// Declares structs that are [`Table`]s. Their comments go into the source too.
macro_rules! parameters {
    ($($(#[doc = $note:literal])* struct $name:ident $(<$life:lifetime>)? {
        $($(#[doc = $member_note:literal])* $member:ident: $type:ty),* $(,)?
    })*) => {$(
        $(#[doc = $note])*
        #[derive(Clone, Default)]
        pub struct $name $(<$life>)? { $($(#[doc = $member_note])* pub $member: $type),* }

        impl $(<$life>)? $crate::gpu::parameters::Table for $name $(<$life>)? {
            const NAME: &'static str = stringify!($name);
            const NOTE: &'static [&'static str] = &[$($note),*];

            fn members(&self, mut visit: impl FnMut(&str, &[&str], &dyn $crate::gpu::parameters::Member)) {
                $(visit(stringify!($member), &[$($member_note),*], &self.$member);)*
            }
        }
    )*};
}
pub(super) use parameters;

/// A struct of parameters.
pub trait Table: Sized {
    const NAME: &'static str;
    /// The lines of its comment.
    const NOTE: &'static [&'static str];

    /// Calls `visit` with the name, the comment and the value of each member, in order.
    fn members(&self, visit: impl FnMut(&str, &[&str], &dyn Member));

    /// The words of a launch.
    fn words(&self, backend: Backend) -> Vec<u32> {
        let mut words = Vec::with_capacity(32);
        self.write(backend, &mut words);
        words
    }
}

/// What a [`Table`] can hold: a number, four words, another table, or a `Vec` as an array. An
/// `Option` is a member only if it is present, and a slice of [`Named`] is one for each.
pub trait Member {
    /// What the member's offset is a multiple of, in words.
    fn alignment(&self, backend: Backend) -> usize;

    /// Appends the value to `words`, which end at a multiple of the alignment.
    fn write(&self, backend: Backend, words: &mut Vec<u32>);

    /// The name and the type of each member that it becomes. The structs among those types are
    /// added to `structs`.
    fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]>;
}

/// A value of a list whose members are known only at run time. It prints as its name.
pub struct Named<T> {
    pub name: &'static str,
    /// The epilogue's operand that it belongs to, whose index ends the name.
    pub operand: Option<usize>,
    pub value: T,
}

/// The definitions of some tables and of those inside them, each once and before its use.
pub struct Structs {
    backend: Backend,
    definitions: Vec<String>,
}

/// The source that defines the structs of `tables`. Their numbers do not matter, but their options
/// and lengths do.
pub fn definitions(backend: Backend, tables: &[&dyn Member]) -> String {
    let mut structs = Structs { backend, definitions: Vec::new() };
    for table in tables {
        table.declare("", &mut structs);
    }
    structs.definitions.join("\n")
}

fn pad(words: &mut Vec<u32>, alignment: usize) {
    words.resize(words.len().next_multiple_of(alignment), 0);
}

fn comment(indent: &str, lines: &[&str]) -> String {
    lines.iter().map(|line| format!("{indent}//{line}\n")).collect()
}

impl<T: Table> Member for T {
    fn alignment(&self, backend: Backend) -> usize {
        let mut greatest = 1;
        self.members(|_, _, member| greatest = greatest.max(member.alignment(backend)));
        greatest
    }

    fn write(&self, backend: Backend, words: &mut Vec<u32>) {
        self.members(|_, _, member| {
            pad(words, member.alignment(backend));
            member.write(backend, words);
        });
        pad(words, self.alignment(backend));
    }

    fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]> {
        let is_cuda = structs.backend == Backend::Cuda;
        let mut text = format!("{}struct {} {{\n", comment("", T::NOTE), T::NAME);
        self.members(|name, mut note, member| {
            for [name, kind] in member.declare(name, structs) {
                text += &comment("    ", std::mem::take(&mut note));
                text += &if is_cuda {
                    format!("    {kind} {name};\n")
                } else {
                    format!("    {name}: {kind},\n")
                };
            }
        });
        text += if is_cuda { "};\n" } else { "}\n" };
        if !structs.definitions.contains(&text) {
            structs.definitions.push(text);
        }
        vec![[name.into(), T::NAME.into()]]
    }
}

/// C's own names for the types let the structs stand before any `typedef`. WGSL has no 64 bits.
macro_rules! numbers {
    ($($type:ty => $c:literal),*) => {$(
        impl Member for $type {
            fn alignment(&self, _: Backend) -> usize {
                size_of::<Self>() / 4
            }

            fn write(&self, _: Backend, words: &mut Vec<u32>) {
                words.extend(self.to_le_bytes().as_chunks().0.iter().copied().map(u32::from_le_bytes));
            }

            fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]> {
                let kind = if structs.backend == Backend::Cuda { $c } else { stringify!($type) };
                vec![[name.into(), kind.into()]]
            }
        }
    )*};
}

numbers!(u32 => "unsigned", f32 => "float", u64 => "unsigned long long", i64 => "long long");

/// An array in C, and a vector in WGSL.
impl Member for [u32; 4] {
    fn alignment(&self, backend: Backend) -> usize {
        if backend == Backend::Cuda { 1 } else { 4 }
    }

    fn write(&self, _: Backend, words: &mut Vec<u32>) {
        words.extend(self);
    }

    fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]> {
        match structs.backend {
            Backend::Cuda => self.to_vec().declare(name, structs),
            _ => vec![[name.into(), "vec4u".into()]],
        }
    }
}

/// Neither language has an empty array.
impl<T: Member> Member for Vec<T> {
    fn alignment(&self, backend: Backend) -> usize {
        self[0].alignment(backend)
    }

    fn write(&self, backend: Backend, words: &mut Vec<u32>) {
        self.iter().for_each(|item| item.write(backend, words));
    }

    fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]> {
        let (backend, len) = (structs.backend, self.len());
        let array = |[name, kind]: [String; 2]| match backend {
            Backend::Cuda => [format!("{name}[{len}]"), kind],
            _ => [name, format!("array<{kind}, {len}>")],
        };
        self[0].declare(name, structs).into_iter().map(array).collect()
    }
}

impl<T: Member> Member for Option<T> {
    fn alignment(&self, backend: Backend) -> usize {
        self.as_ref().map_or(1, |member| member.alignment(backend))
    }

    fn write(&self, backend: Backend, words: &mut Vec<u32>) {
        self.iter().for_each(|member| member.write(backend, words));
    }

    fn declare(&self, name: &str, structs: &mut Structs) -> Vec<[String; 2]> {
        self.as_ref().map_or(Vec::new(), |member| member.declare(name, structs))
    }
}

impl<T: Member> Member for &[Named<T>] {
    fn alignment(&self, backend: Backend) -> usize {
        self.first().map_or(1, |named| named.value.alignment(backend))
    }

    fn write(&self, backend: Backend, words: &mut Vec<u32>) {
        self.iter().for_each(|named| named.value.write(backend, words));
    }

    fn declare(&self, _: &str, structs: &mut Structs) -> Vec<[String; 2]> {
        self.iter().flat_map(|named| named.value.declare(&named.to_string(), structs)).collect()
    }
}

impl<T> Display for Named<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)?;
        self.operand.map_or(Ok(()), |index| write!(f, "{index}"))
    }
}
