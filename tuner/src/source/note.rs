//! The comment that ends an entry of a lock file: whose entry it is, and how it was timed.

use nibblesmith_dsl::cpu::space::Tiling;
use nibblesmith_dsl::lock::Entry;

/// What a lock file's comment says of a winner that other programs disturbed.
pub const BUSY_NOTE: &str = "(timed on a busy machine)";
const SOFTWARE: &str = "(timed in software, not on a GPU)";
const TILING: &str = "(tiling ";
const USUAL: &str = "(usual sizes)";

pub struct Note<'a> {
    /// A scheme's name, or the names of the structs that derive the kernel.
    pub name: &'a str,
    /// Tells apart structs of one name, in other packages or behind other features.
    pub tiling: &'a Tiling,
    /// Whether its run was given no size, and so wanted all of the kernel's usual ones.
    pub is_usual: bool,
    pub is_software: bool,
    pub is_busy: bool,
}

impl Note<'_> {
    pub fn text(&self) -> String {
        let marks =
            [(USUAL, self.is_usual), (SOFTWARE, self.is_software), (BUSY_NOTE, self.is_busy)];
        let marks = marks.into_iter().filter_map(|(mark, applies)| applies.then_some(mark));
        let tiling = spelt(self.tiling).map(|text| format!("{TILING}{text})"));
        Vec::from_iter([self.name].into_iter().chain(tiling.as_deref()).chain(marks)).join(" ")
    }
}

pub fn names(entry: &Entry) -> impl Iterator<Item = &str> {
    let names = entry.note.split('(').next().unwrap_or_default();
    names.split(", ").map(str::trim).filter(|name| !name.is_empty())
}

/// The entry's `#[tiling]`, as [`spelt`] gives it.
pub fn tiling(entry: &Entry) -> Option<&str> {
    Some(entry.note.split_once(TILING)?.1.split_once(')')?.0)
}

/// A tiling as text, such as `m=1,2 k=64`. `None` for a kernel without `#[tiling]`.
pub fn spelt(Tiling { m, n, k }: &Tiling) -> Option<String> {
    let limited = [("m", m), ("n", n), ("k", k)].into_iter().filter(|(_, sizes)| !sizes.is_empty());
    let parts = Vec::from_iter(limited.map(|(side, sizes)| {
        format!("{side}={}", Vec::from_iter(sizes.iter().map(usize::to_string)).join(","))
    }));
    (!parts.is_empty()).then(|| parts.join(" "))
}

pub fn is_usual(entry: &Entry) -> bool {
    entry.note.contains(USUAL)
}
