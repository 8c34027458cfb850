//! The union of databases. Keys are natural or random and rows never change, so the order of
//! the sources does not matter, and neither does a repeat.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::{Archive, quoted, text, trouble};

#[derive(Serialize)]
pub struct Added {
    pub table: String,
    pub added: u64,
}

/// `target` is opened only once every source has proved sound, and changes in one transaction.
pub fn merge(sources: &[PathBuf], target: &Path) -> Result<Vec<Added>> {
    let mut union = Archive::scratch()?;
    for source in sources {
        let snapshot = Archive::snapshot(source)?;
        // To SQLite that is a new database, but here it is more likely a failed download.
        ensure!(fs::metadata(source)?.len() > 0, "{}: it is empty", trouble(source));
        union.absorb(&snapshot).with_context(|| format!("cannot merge {}", source.display()))?;
    }
    let added = Archive::edit(target)?.absorb(&union);
    added.with_context(|| format!("cannot merge into {}", target.display()))
}

impl Archive {
    fn absorb(&mut self, source: &Self) -> Result<Vec<Added>> {
        // From a new database, so that tables which a user has added stay where they are.
        let tables = Self::scratch()?.names(
            "SELECT name FROM sqlite_schema
             WHERE type = 'table' AND name NOT GLOB '_sqlx*' AND name NOT GLOB 'sqlite_*'",
            &[],
        )?;
        self.execute("ATTACH ? AS source", &[text(&source.path)?.into()])?;
        let added = self.transaction(|archive| {
            archive.execute("PRAGMA defer_foreign_keys = ON", &[])?;
            let copy = |table: String| Ok(Added { added: archive.copy_rows(&table)?, table });
            tables.into_iter().map(copy).collect()
        })?;
        self.execute("DETACH source", &[])?;
        Ok(added)
    }

    fn copy_rows(&mut self, table: &str) -> Result<u64> {
        let columns = Vec::from_iter(self.columns(table)?.iter().map(|name| quoted(name)));
        let (name, columns) = (quoted(table), columns.join(", "));
        let theirs = format!("SELECT {columns} FROM source.{name}");
        let added =
            self.execute(&format!("INSERT OR IGNORE INTO main.{name} ({columns}) {theirs}"), &[])?;
        // Keeping either of two rows with one key would make the result depend on the order.
        let left_out =
            format!("SELECT count(*) FROM ({theirs} EXCEPT SELECT {columns} FROM main.{name})");
        let clashes = self.count(&left_out, &[])?;
        ensure!(
            clashes == 0,
            "in `{table}`, {clashes} of its rows differ from another database's with the same key, \
             so one of the two was edited"
        );
        Ok(added)
    }
}
