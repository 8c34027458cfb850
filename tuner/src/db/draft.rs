//! The samples of the stage in progress, in a file beside the database.
//!
//! A commit waits for the disk, which takes longer than a sample. An appended line does not, and
//! outlives the process all the same. Whoever opens the database next takes the lines in.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::{Connection, SqliteConnection};

use super::store::{plain, random_id};
use crate::base::statistics::{Summary, mean, median};

const SUFFIX: &str = ".draft";

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub case_id: String,
    pub stage: u32,
    pub variant: String,
    pub source_hash: String,
    pub compiler: String,
    pub phase: String,
    pub microseconds: f64,
    /// To the baseline's latest sample.
    pub relative: f64,
    pub busy_percent: Option<f64>,
    pub unix_seconds: f64,
}

/// It stays locked for as long as its tuner lives.
pub struct Draft {
    file: File,
    path: PathBuf,
}

impl Draft {
    pub fn create(database: &Path) -> io::Result<Self> {
        let mut path = database.as_os_str().to_owned();
        // A new name each time: Windows keeps a removed file's name while anybody has it open.
        path.push(format!("-{}{SUFFIX}", random_id()));
        // Windows neither locks nor truncates a file that is open only for appending.
        let file = File::create_new(&path)?;
        // Where the file system has no locks, nobody takes the lines in.
        let _ = file.lock();
        Ok(Self { file, path: path.into() })
    }

    pub fn append(&mut self, line: &Line) -> Result<()> {
        Ok(self.file.write_all((serde_json::to_string(line)? + "\n").as_bytes())?)
    }

    /// Once the database has the stage.
    pub fn discard(self) -> io::Result<()> {
        // Somebody may have opened it already.
        self.file.set_len(0)?;
        // An empty draft is harmless, should a virus scanner keep it from being removed.
        let _ = fs::remove_file(&self.path);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Closing the file would do it too, but on Windows only some time later.
        let _ = self.file.unlock();
    }
}

/// Adds the abandoned drafts of `database` to it, or to a copy of it. Returns their files.
pub async fn take_in(connection: &mut SqliteConnection, database: &Path) -> Result<Vec<PathBuf>> {
    let database = std::path::absolute(database)?;
    let prefix = format!("{}-", database.file_name().unwrap_or_default().display());
    let is_draft = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let id = name.strip_prefix(&prefix).and_then(|rest| rest.strip_suffix(SUFFIX));
        id.is_some_and(|id| id.bytes().all(|digit| digit.is_ascii_hexdigit()))
    };
    let entries = database.parent().and_then(|folder| fs::read_dir(folder).ok());
    let mut taken = Vec::new();
    for path in entries.into_iter().flatten().flatten().map(|it| it.path()).filter(is_draft) {
        if let Some(text) = abandoned(&path) {
            insert(connection, &text).await.map_err(plain)?;
            taken.push(path);
        }
    }
    Ok(taken)
}

fn abandoned(path: &Path) -> Option<String> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    file.try_lock_shared().ok()?;
    file.read_to_end(&mut bytes).ok()?;
    // An empty one may be about to get its lock.
    (!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

async fn insert(connection: &mut SqliteConnection, text: &str) -> sqlx::Result<()> {
    let mut rows: BTreeMap<_, Vec<Line>> = BTreeMap::new();
    // The last line may be cut short.
    for line in text.lines().filter_map(|line| serde_json::from_str::<Line>(line).ok()) {
        rows.entry((line.case_id.clone(), line.stage, line.variant.clone()))
            .or_default()
            .push(line);
    }
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    for lines in rows.values() {
        let time = Summary::of(&Vec::from_iter(lines.iter().map(|line| line.microseconds)));
        let last = &lines[lines.len() - 1];
        // The stage may have been committed just before the end.
        let statement = sqlx::query(
            "INSERT OR IGNORE INTO measurements (case_id, stage, variant, source_hash, compiler,
                 phase, samples, median_us, best_us, spread_us, relative, busy_percent, measured_at)
             SELECT id, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?,
                 strftime('%Y-%m-%dT%H:%M:%fZ', ?, 'unixepoch')
             FROM cases WHERE id = ?",
        )
        .bind(last.stage)
        .bind(&last.variant)
        .bind(&last.source_hash)
        .bind(&last.compiler)
        .bind(&last.phase)
        .bind(time.samples as i64)
        .bind(time.median)
        .bind(time.best)
        .bind(time.spread)
        .bind(median(&Vec::from_iter(lines.iter().map(|line| line.relative))))
        .bind(mean(lines.iter().filter_map(|line| line.busy_percent)).map(f64::round))
        .bind(last.unix_seconds)
        .bind(&last.case_id);
        statement.execute(&mut *transaction).await?;
    }
    transaction.commit().await
}
