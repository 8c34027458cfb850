//! A generated module as its items, and what each of them needs.

use std::collections::{BTreeMap, BTreeSet};

/// The items of a module that is indented as [`indent`](crate::engine::indent) leaves it.
pub(super) struct Items<'a> {
    /// Each with the comments and attributes before it.
    texts: Vec<&'a str>,
    /// A type's name stands for its `impl` too. Imports and assertions have the name `_`.
    named: BTreeMap<&'a str, Vec<usize>>,
}

impl<'a> Items<'a> {
    pub fn new(source: &'a str) -> Self {
        let mut items = Self { texts: Vec::new(), named: BTreeMap::new() };
        let (mut start, mut end, mut head) = (0, 0, None);
        for line in source.split_inclusive('\n') {
            end += line.len();
            if matches!(line.as_bytes()[0], b' ' | b'\n' | b'/' | b'#') {
                continue;
            }
            let first = *head.get_or_insert(line);
            if line.trim_end().ends_with(['}', ';']) {
                items.named.entry(name(first)).or_default().push(items.texts.len());
                items.texts.push(&source[start..end]);
                (start, head) = (end, None);
            }
        }
        items
    }

    pub fn count(&self) -> usize {
        self.texts.len()
    }

    /// The items with these names, and all that they mention, directly or through others.
    pub fn needed_by(&self, names: &[&str]) -> BTreeSet<usize> {
        let mut needed = BTreeSet::new();
        let mut seen = BTreeSet::new();
        let mut pending = names.to_vec();
        while let Some(name) = pending.pop() {
            for &item in self.named.get(name).into_iter().flatten() {
                needed.insert(item);
                for word in code(self.texts[item]).flat_map(mentions) {
                    if self.named.contains_key(word) && seen.insert(word) {
                        pending.push(word);
                    }
                }
            }
        }
        needed
    }

    pub fn text(&self, items: &BTreeSet<usize>) -> String {
        items.iter().map(|item| self.texts[*item]).collect()
    }

    /// Their text without comments and without the lines that enable features.
    pub fn substance(&self, items: &BTreeSet<usize>) -> String {
        items.iter().flat_map(|item| code(self.texts[*item])).collect()
    }
}

/// The name in the first line of an item.
fn name(head: &str) -> &str {
    let keywords =
        ["pub", "unsafe", "extern", "C", "fn", "const", "static", "struct", "impl", "type"];
    let mut words = head.split(|c: char| !c.is_alphanumeric() && c != '_');
    let name = words.find(|word| !word.is_empty() && !keywords.contains(word));
    name.filter(|name| *name != "use").unwrap_or("_")
}

fn code(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive('\n')
        .map(str::trim_ascii_start)
        .filter(|line| !line.starts_with("//") && !line.starts_with("#[target_feature"))
}

/// The words that may name an item: not fields or methods, nor what a `:` declares.
fn mentions(line: &str) -> Vec<&str> {
    // Macros are built without optimization, where this is many times as fast as iterators.
    let (bytes, mut words, mut end) = (line.as_bytes(), Vec::new(), 0);
    while end < bytes.len() {
        let start = end;
        while end < bytes.len()
            && matches!(bytes[end], b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_')
        {
            end += 1;
        }
        if end > start && bytes[start] > b'9' {
            let is_member = matches!(bytes[..start], [.., before, b'.'] if before != b'.');
            let is_declared = matches!(bytes[end..], [b':', b' ', ..]);
            if !is_member && !is_declared && &line[start..end] != "_" {
                words.push(&line[start..end]);
            }
        }
        end += 1;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_needs_what_it_mentions_and_no_namesake_of_a_field() {
        let needed = "const END: usize = 2;\nstruct Row {\n    scale: u8,\n}\nimpl Row {\n    \
            fn get(&self) {\n        right::<1>(self.scale);\n    }\n}\nfn right() {}\n\
            // Not scale.\n#[inline]\npub fn entry(row: Row) {\n    for _ in 0..END {}\n}\n";
        let source = format!("use other::*;\nfn scale() {{\n}}\n{needed}");
        let items = Items::new(&source);
        assert_eq!(items.text(&items.needed_by(&["entry"])), needed);
        assert_eq!(items.text(&items.needed_by(&["_"])), "use other::*;\n");
    }
}
