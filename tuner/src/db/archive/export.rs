//! A table or view as CSV or JSON.

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::{Archive, cells, quoted};
use crate::base::usage::{WrongUsage, did_you_mean};

pub struct Table {
    columns: Vec<String>,
    rows: Vec<Vec<Value>>,
}

impl Archive {
    /// The rows are sorted, so that equal databases give equal text.
    pub fn table(&mut self, name: &str) -> Result<Table> {
        let known = self.names(
            "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')
                 AND name NOT GLOB '_sqlx*' AND name NOT GLOB 'sqlite_*' ORDER BY name",
            &[],
        )?;
        let (list, hint) = (known.join(", "), did_you_mean(name, &known));
        let complaint = format!("no table is named `{name}`; there are {list}{hint}");
        ensure!(known.iter().any(|table| table == name), WrongUsage(complaint));
        let columns = self.columns(name)?;
        let order = Vec::from_iter((1..=columns.len()).map(|place| place.to_string())).join(", ");
        let rows = self.fetch(&format!("SELECT * FROM {} ORDER BY {order}", quoted(name)), &[])?;
        Ok(Table { columns, rows: rows.iter().map(|row| cells(row).collect()).collect() })
    }
}

impl Table {
    /// The header, then the records.
    pub fn csv(&self) -> impl Iterator<Item = String> {
        let header = Vec::from_iter(self.columns.iter().map(|name| text_field(name)));
        let records = self.rows.iter().map(|row| Vec::from_iter(row.iter().map(field)));
        [header].into_iter().chain(records).map(|fields| fields.join(","))
    }

    pub fn objects(&self) -> impl Iterator<Item = impl Serialize> {
        self.rows.iter().map(|cells| Object { names: &self.columns, cells })
    }
}

/// Keeps the columns in their order, which `serde_json`'s map would not.
struct Object<'a> {
    names: &'a [String],
    cells: &'a [Value],
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.names.iter().zip(self.cells))
    }
}

fn field(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text_field(text),
        number => number.to_string(),
    }
}

fn text_field(text: &str) -> String {
    // A spreadsheet would run it as a formula, quoted or not.
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    let text = if is_formula { format!("'{text}") } else { text.into() };
    // Some locales split at semicolons or tabs.
    if text.contains([',', ';', '\t', '"', '\n', '\r']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_a_formula_or_another_field() {
        let texts = ["q4_k", "=1+1", " @SUM(A1)", "-2", "\tx", "a,\"b\"\nc", "a;=1"];
        let fields =
            ["q4_k", "'=1+1", "' @SUM(A1)", "'-2", "\"'\tx\"", "\"a,\"\"b\"\"\nc\"", "\"a;=1\""];
        assert_eq!(texts.map(text_field), fields);
        assert_eq!([Value::from(-2), Value::Null].each_ref().map(field), ["-2", ""]);
    }
}
