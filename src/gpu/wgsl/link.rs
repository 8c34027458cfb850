//! Turns a whole program into a part of another. WGSL has no namespaces, so its names are changed.
//!
//! This reads only our own sources, in which each declaration of the module starts a line, and
//! those of bindings, variables and aliases also end on it.

use std::collections::HashMap;

/// How one program is changed.
pub struct Linker<'a> {
    /// What ends each name that it keeps.
    pub suffix: String,
    /// The names that it does not declare any longer, and what takes their place.
    pub imports: HashMap<&'a str, String>,
    /// The new number of the binding with a name.
    pub binding: &'a mut dyn FnMut(&str) -> usize,
}

impl Linker<'_> {
    /// `source` without its [directives](is_directive), and with its entry points as plain functions.
    pub fn link(&mut self, source: &str) -> String {
        let own = source
            .lines()
            .filter_map(declared)
            .map(|name| (name, format!("{name}{}", self.suffix)));
        let names: HashMap<_, _> = own.chain(self.imports.clone()).collect();
        let (mut text, mut in_struct) = (String::new(), false);
        for line in source.lines() {
            let name = declared(line);
            if is_directive(line)
                || line.starts_with("@compute")
                || name.is_some_and(|name| self.imports.contains_key(name))
            {
                continue;
            }
            let mut line = without_builtins(line);
            if let Some((name, at)) = name.zip(line.find(" var<")) {
                line.replace_range(..at, &format!("@group(0) @binding({})", (self.binding)(name)));
            }
            in_struct |= line.starts_with("struct ");
            let (code, comment) = line.split_at(line.find("//").unwrap_or(line.len()));
            rename(code, &names, in_struct, &mut text);
            text.extend([comment, "\n"]);
            in_struct &= !code.contains('}');
        }
        text
    }
}

/// Whether `line` turns a feature on, and so must come before all declarations.
pub fn is_directive(line: &str) -> bool {
    line.starts_with("enable ") || line.starts_with("requires ")
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The name that `line` adds to the module.
fn declared(line: &str) -> Option<&str> {
    let rest = match line.split_once(' ')? {
        ("alias" | "const" | "fn" | "struct", rest) => rest,
        _ if line.starts_with("var<") || line.starts_with("@group") => line.split_once("> ")?.1,
        _ => return None,
    };
    rest.split(|character| !is_in_name(character)).next()
}

fn without_builtins(line: &str) -> String {
    let mut pieces = line.split("@builtin(");
    let first = pieces.next();
    first.into_iter().chain(pieces.filter_map(|piece| Some(piece.split_once(") ")?.1))).collect()
}

/// Appends `code` with `names` changed. Members keep theirs. A local name that hides one of the
/// module is changed too, and so still hides it.
fn rename(mut code: &str, names: &HashMap<&str, String>, in_struct: bool, text: &mut String) {
    while let Some(start) = code.find(is_in_name) {
        let (before, rest) = code.split_at(start);
        let (name, after) =
            rest.split_at(rest.find(|character| !is_in_name(character)).unwrap_or(rest.len()));
        let is_member = before.ends_with('.') || in_struct && after.starts_with(':');
        text.extend([before, names.get(name).filter(|_| !is_member).map_or(name, String::as_str)]);
        code = after;
    }
    text.push_str(code);
}
