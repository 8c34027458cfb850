//! The database as a whole, for the commands that read, join and thin it out.

pub mod export;
pub mod history;
pub mod merge;
pub mod mixes;
pub mod peers;
pub mod prune;
pub mod records;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow};
use sqlx::{AssertSqlSafe, Column, Connection, Row, Sqlite, SqliteConnection};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::store::{APPLICATION_ID, FILE_NAME, connect, plain};
use super::{draft, schema};
use crate::source::project::Project;

pub struct Archive {
    /// `None` only once it is dropped.
    connection: Option<SqliteConnection>,
    runtime: Runtime,
    path: PathBuf,
    /// Holds the file, if it is temporary.
    _folder: Option<TempDir>,
}

/// The file of `--db`, or else the usual one. Nothing is created.
pub fn locate(asked: Option<&Path>) -> Result<PathBuf> {
    let usual = || Ok(Project::locate()?.root.join(".nibblesmith").join(FILE_NAME));
    asked.map_or_else(usual, |path| Ok(path.into()))
}

impl Archive {
    /// Opens or creates a database, to change it.
    pub fn edit(path: &Path) -> Result<Self> {
        // Opening reads only a few pages, and would miss damage in the others.
        if path.exists() {
            Self::snapshot(path)?;
        }
        Self::open(path, None).with_context(|| trouble(path))
    }

    /// A checked and migrated copy of a database. The file itself is only read.
    pub fn snapshot(path: &Path) -> Result<Self> {
        let take = || {
            ensure!(path.exists(), "there is no such file; `nibblesmith tune` writes one");
            ensure!(path.is_file(), "it is not a file");
            let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
            let copy = folder.path().join(FILE_NAME);
            self::runtime()?.block_on(copy_checked(path, &copy))?;
            let mut archive = Self::open(&copy, Some(folder))?;
            let (runtime, connection) = archive.parts();
            runtime.block_on(draft::take_in(connection, path))?;
            let orphans = archive.count("SELECT count(*) FROM pragma_foreign_key_check", &[])?;
            ensure!(orphans == 0, "{orphans} of its rows refer to rows that it lacks");
            Ok(archive)
        };
        take().with_context(|| trouble(path))
    }

    /// An empty database that vanishes when dropped.
    fn scratch() -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
        Self::open(&folder.path().join(FILE_NAME), Some(folder))
    }

    fn open(path: &Path, folder: Option<TempDir>) -> Result<Self> {
        let runtime = runtime()?;
        let connection = Some(runtime.block_on(connect(path))?);
        Ok(Self { connection, runtime, path: path.into(), _folder: folder })
    }

    fn parts(&mut self) -> (&Runtime, &mut SqliteConnection) {
        (&self.runtime, self.connection.as_mut().expect("it is open until it is dropped"))
    }

    /// Returns the number of rows that changed.
    fn execute(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        let (runtime, connection) = self.parts();
        let done = runtime.block_on(statement(sql, values).execute(connection));
        Ok(done.map_err(plain)?.rows_affected())
    }

    fn fetch(&mut self, sql: &str, values: &[Value]) -> Result<Vec<SqliteRow>> {
        let (runtime, connection) = self.parts();
        runtime.block_on(statement(sql, values).fetch_all(connection)).map_err(plain)
    }

    /// Fills the fields of `T` from the columns of the same names.
    fn select<T: DeserializeOwned>(&mut self, sql: &str, values: &[Value]) -> Result<Vec<T>> {
        let record = |row: &SqliteRow| {
            let names = row.columns().iter().map(|column| column.name().to_owned());
            serde_json::from_value(names.zip(cells(row)).collect())
                .context("a row of the database holds an impossible value")
        };
        self.fetch(sql, values)?.iter().map(record).collect()
    }

    fn count(&mut self, sql: &str, values: &[Value]) -> Result<u64> {
        Ok(self.fetch(sql, values)?.first().context("no count")?.try_get(0)?)
    }

    fn names(&mut self, sql: &str, values: &[Value]) -> Result<Vec<String>> {
        self.fetch(sql, values)?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    fn columns(&mut self, table: &str) -> Result<Vec<String>> {
        self.names("SELECT name FROM pragma_table_info(?, 'main')", &[table.into()])
    }

    /// Does all of `work` or none of it.
    fn transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.execute("BEGIN IMMEDIATE", &[])?;
        let done = work(self).and_then(|value| self.execute("COMMIT", &[]).map(|_| value));
        if done.is_err() {
            // After some errors, such as a full disk, SQLite has rolled back already.
            let _ = self.execute("ROLLBACK", &[]);
        }
        done
    }
}

impl Drop for Archive {
    /// Left to itself, sqlx closes the file later, and Windows cannot remove its folder until then.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            let _ = self.runtime.block_on(connection.close());
        }
    }
}

/// `sql` holds only this program's text and quoted names. Users' text goes into `values`.
fn statement(sql: &str, values: &[Value]) -> sqlx::query::Query<'static, Sqlite, SqliteArguments> {
    values.iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match value {
        Value::Number(number) if number.is_i64() => query.bind(number.as_i64()),
        Value::Number(number) => query.bind(number.as_f64()),
        Value::Bool(flag) => query.bind(*flag),
        other => query.bind(other.as_str()),
    })
}

fn cells(row: &SqliteRow) -> impl Iterator<Item = Value> {
    (0..row.len()).map(|index| {
        let integer = row.try_get::<Option<i64>, _>(index).map(Value::from);
        let number = integer.or_else(|_| row.try_get::<f64, _>(index).map(Value::from));
        let bytes = || row.try_get_unchecked::<&[u8], _>(index).unwrap_or_default();
        number.unwrap_or_else(|_| String::from_utf8_lossy(bytes()).into())
    })
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The copy is of one moment, even while a tuner writes.
async fn copy_checked(source: &Path, copy: &Path) -> Result<()> {
    let mut connection = open_unchanged(source, copy).await?;
    let (owner, tables): (i32, i64) = sqlx::query_as(
        "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id",
    )
    .fetch_one(&mut connection)
    .await
    .map_err(plain)?;
    if (owner, tables) == (0, 0) {
        return connection.close().await.map_err(plain);
    }
    ensure!(owner == APPLICATION_ID, "it belongs to another program");
    let check = sqlx::query_scalar("PRAGMA integrity_check(1)").fetch_one(&mut connection).await;
    let verdict: String = check.map_err(plain)?;
    ensure!(verdict == "ok", "it is corrupt: {}", verdict.lines().last().unwrap_or_default());
    let version = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations");
    let version: i64 = version.fetch_one(&mut connection).await.map_err(plain)?;
    ensure!(
        schema::migrator().version_exists(version),
        "a newer nibblesmith wrote it (schema {version}); update this one"
    );
    let vacuum = statement("VACUUM INTO ?", &[text(copy)?.into()]);
    vacuum.execute(&mut connection).await.map_err(plain)?;
    connection.close().await.map_err(plain)
}

/// A tuner that was killed within a commit leaves a journal, and SQLite must write to undo it.
/// It works on copies of the two files, which go beside `scratch`.
async fn open_unchanged(source: &Path, scratch: &Path) -> Result<SqliteConnection> {
    const NEEDS_ROLLBACK: &str = "776";
    let open = async |path: &Path, read_only| {
        let options = SqliteConnectOptions::new().filename(path).read_only(read_only);
        let options = options.busy_timeout(Duration::from_secs(60));
        let mut connection = SqliteConnection::connect_with(&options).await?;
        sqlx::query("SELECT count(*) FROM sqlite_schema").execute(&mut connection).await?;
        Ok::<_, sqlx::Error>(connection)
    };
    let source = fs::canonicalize(source)?;
    match open(&source, true).await {
        Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(NEEDS_ROLLBACK) => {
            let journal =
                |path: &Path| [path.as_os_str(), OsStr::new("-journal")].join(OsStr::new(""));
            let undone = scratch.with_file_name("interrupted.db");
            fs::write(journal(&undone), fs::read(journal(&source))?)?;
            fs::write(&undone, fs::read(&source)?)?;
            open(&undone, false).await.map_err(plain)
        }
        opened => opened.map_err(plain),
    }
}

fn text(temporary: &Path) -> Result<&str> {
    temporary.to_str().context("the temporary folder's name is not UTF-8")
}

fn runtime() -> Result<Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_time().build()?)
}

fn trouble(path: &Path) -> String {
    format!("cannot use the database {}", path.display())
}
