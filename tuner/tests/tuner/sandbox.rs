//! A temporary folder to run the command in.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use nibblesmith_dsl::lock::{Entry, FILE_NAME, Lock};
use serde_json::Value;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, Connection, Row, SqliteConnection};
use tempfile::TempDir;

/// Flags that keep a run short on any machine.
pub const QUICK: &str = "--isa portable --threads 1 --weight-mib 0 --budget 20ms";

pub const DATABASE: &str = ".nibblesmith/measurements.db";

pub struct Sandbox {
    folder: TempDir,
    variables: Vec<(&'static str, OsString)>,
}

/// What a finished command left.
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    /// Most tests need no compiler, and are quicker without.
    pub fn without_rustc() -> Self {
        Self::new().with_rustc("absent")
    }

    pub fn with_rustc(self, name: &str) -> Self {
        let path = self.path(name);
        self.with_variable("RUSTC", path)
    }

    pub fn with_variable(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).current_dir(self.folder.path());
        command.env_remove("NIBBLESMITH_LOCK").env_remove("NIBBLESMITH_ISA");
        // Tests share the machine, so the tuner would find it now busy and now quiet.
        command.env("NIBBLESMITH_TEST_BUSY", "0");
        // Or else a short budget would time few cases, and not always the same.
        command.env("NIBBLESMITH_TEST_NO_DEADLINE", "1");
        command.env("CARGO_NET_OFFLINE", "true");
        // Kept between runs, so that the dependencies of a user's crate are built once.
        command.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("user-crate"));
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn tuner(&self, arguments: &str) -> Command {
        self.command(env!("CARGO_BIN_EXE_nibblesmith"), arguments)
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.tuner(arguments).output().unwrap().into()
    }

    /// The lock file's entries for all devices.
    pub fn locked(&self) -> Vec<Entry> {
        Lock::read(&self.path(FILE_NAME)).unwrap().devices.into_values().flatten().collect()
    }

    /// Runs SQL on the database, and returns the first column, which is text.
    pub fn sql(&self, sql: &str) -> Vec<String> {
        let options =
            SqliteConnectOptions::new().filename(self.path(DATABASE)).create_if_missing(true);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(async {
            let mut connection = SqliteConnection::connect_with(&options).await.unwrap();
            let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await.unwrap();
            connection.close().await.unwrap();
            rows.iter().map(|row| row.get(0)).collect()
        })
    }
}

/// Puts `code` into the tuner's cache, with the checksum that makes it pass for compiled code.
pub fn plant(entry: &Path, code: &str) {
    nibblesmith::internal::cache::write(entry, code.as_bytes()).unwrap();
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(&self, status: i32, message: &str) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert!(self.stderr.contains(message), "no `{message}` in: {}", self.stderr);
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.succeeds().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
