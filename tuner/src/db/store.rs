//! The database. Each call commits, so a run that is killed keeps what it has measured.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nibblesmith_dsl::GENERATOR_VERSION;
use sqlx::migrate::MigrateError;
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow};
use sqlx::{AssertSqlSafe, Connection, Sqlite, SqliteConnection};
use tokio::runtime::Runtime;

use super::draft::{self, Draft};
use super::schema;
use crate::problem::kernel::Kernel;
use crate::problem::shard::Shard;
use crate::search::{Measurement, Phase};
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::candidate::{Candidate, Failure};
use crate::target::case::Case;
use crate::target::finding::Finding;
use crate::target::worker::Footprint;

pub const FILE_NAME: &str = "measurements.db";
pub const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Nibb");

type Statement = sqlx::query::Query<'static, Sqlite, SqliteArguments>;

/// A connection, and the run that it records.
pub struct Store {
    connection: SqliteConnection,
    runtime: Runtime,
    path: PathBuf,
    run_id: String,
    draft: Option<Draft>,
}

impl Store {
    /// Opens the database of `--db`, or else the project's, and starts a run of `command` in it.
    pub fn for_project(
        project: &Project,
        asked: Option<&Path>,
        command: &str,
        backend: Backend,
    ) -> Result<Self> {
        match asked {
            Some(path) => Self::open(path, command, backend),
            None => Self::open(&project.state_folder()?.join(FILE_NAME), command, backend),
        }
    }

    /// Opens or creates the database, and starts a run of `command` in it.
    pub fn open(path: &Path, command: &str, backend: Backend) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let connection = runtime.block_on(connect(path)).with_context(|| trouble(path))?;
        let mut store =
            Self { connection, runtime, path: path.into(), run_id: random_id(), draft: None };
        store.commit_drafts()?;
        let device = backend.device();
        let run = sqlx::query(
            "INSERT INTO runs (id, command, release, backend, microarchitecture, device, software)
             VALUES (?, ?, ?, ?, ?, ?, ?)",
        )
        .bind(&store.run_id)
        .bind(command)
        .bind(env!("CARGO_PKG_VERSION"))
        .bind(backend.name())
        .bind(&device.microarchitecture)
        .bind(&device.name)
        .bind(backend.is_software());
        store.commit([run])?;
        Ok(store)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// Returns the case's id.
    pub fn add_case(&mut self, case: &Case, footprint: Footprint) -> Result<String> {
        let id = random_id();
        let statement = sqlx::query(
            "INSERT INTO cases (id, run_id, fingerprint, scheme, kernel, isa, m, n, k, threads,
                 default_variant, tensor, packed_bytes, copies, conv, repeat)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )
        .bind(&id)
        .bind(&self.run_id)
        .bind(case.kernel.fingerprint())
        .bind(&case.kernel.scheme)
        .bind(case.kernel.struct_names())
        .bind(case.backend.set_name())
        .bind(case.shape().m as i64)
        .bind(case.shape().n as i64)
        .bind(case.shape().k as i64)
        .bind(case.threads as i64)
        .bind(case.name_of(case.default_variant()))
        .bind(case.tensor.as_ref().map(|tensor| tensor.layer.name()))
        .bind(footprint.packed_bytes as i64)
        .bind(footprint.copies as i64)
        .bind(case.size.conv().map(String::from))
        .bind(footprint.repeat as i64);
        self.commit([add_kernel(case.kernel), statement])?;
        Ok(id)
    }

    pub fn add_stage<'a>(
        &mut self,
        (case, case_id, stage): (&Case, &str, u32),
        measurements: impl Iterator<Item = (&'a Candidate, &'a Measurement)>,
        busy_percent: Option<f64>,
    ) -> Result<()> {
        self.commit(measurements.map(|(candidate, measurement)| {
            sqlx::query(
                "INSERT INTO measurements (case_id, stage, variant, source_hash, compiler, phase,
                     samples, median_us, best_us, spread_us, relative, busy_percent)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            )
            .bind(case_id)
            .bind(stage)
            .bind(case.name_of(candidate.variant))
            .bind(&candidate.source_hash)
            .bind(&candidate.compiler)
            .bind(measurement.phase.name())
            .bind(measurement.time.samples as i64)
            .bind(measurement.time.median)
            .bind(measurement.time.best)
            .bind(measurement.time.spread)
            .bind(measurement.relative)
            .bind(busy_percent)
        }))?;
        self.draft.take().map_or(Ok(()), Draft::discard).with_context(|| trouble(&self.path))
    }

    /// Keeps one sample until its stage is added. `times` are its own and the baseline's.
    pub fn add_sample(
        &mut self,
        (case, case_id, stage): (&Case, &str, u32),
        phase: Phase,
        candidate: &Candidate,
        [microseconds, baseline]: [f64; 2],
        busy_percent: Option<f64>,
    ) -> Result<()> {
        let line = draft::Line {
            case_id: case_id.into(),
            stage,
            variant: case.name_of(candidate.variant),
            source_hash: candidate.source_hash.clone(),
            compiler: candidate.compiler.clone(),
            phase: phase.name().into(),
            microseconds,
            relative: microseconds / baseline,
            busy_percent,
            unix_seconds: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        };
        let draft = self.draft.take().map_or_else(|| Draft::create(&self.path), Ok);
        let draft = self.draft.insert(draft.with_context(|| trouble(&self.path))?);
        draft.append(&line).with_context(|| trouble(&self.path))
    }

    /// Adds the samples of the stages that were cut short, this run's too.
    pub fn commit_drafts(&mut self) -> Result<()> {
        self.draft = None;
        let taken = self.runtime.block_on(draft::take_in(&mut self.connection, &self.path));
        for path in taken.with_context(|| trouble(&self.path))? {
            // Another tuner may have been quicker, and taking it in twice changes nothing.
            let _ = std::fs::remove_file(path);
        }
        Ok(())
    }

    pub fn add_winner(&mut self, finding: &Finding) -> Result<()> {
        let statement = sqlx::query(
            "INSERT INTO winners (case_id, variant, median_us, default_us, busy_percent)
             VALUES (?, ?, ?, ?, ?)",
        )
        .bind(&finding.case_id)
        .bind(finding.variant.to_string())
        .bind(finding.time.median)
        .bind(finding.default_us)
        .bind(finding.busy_percent);
        self.commit([statement])
    }

    pub fn add_failure(
        &mut self,
        kernel: &Kernel,
        case_id: Option<&str>,
        candidate: &Candidate,
        failure: &Failure,
    ) -> Result<()> {
        let statement = sqlx::query(
            "INSERT INTO failures (id, run_id, fingerprint, case_id, variant, source_hash,
                 compiler, kind, detail)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        )
        .bind(random_id())
        .bind(&self.run_id)
        .bind(kernel.fingerprint())
        .bind(case_id)
        .bind(candidate.variant.to_string())
        .bind(&candidate.source_hash)
        .bind(&candidate.compiler)
        .bind(failure.kind.name())
        .bind(&failure.detail);
        self.commit([add_kernel(kernel), statement])
    }

    /// Each ceiling is a resource, and its GB/s or GFLOP/s.
    pub fn add_ceilings(
        &mut self,
        isa: &str,
        threads: usize,
        ceilings: impl IntoIterator<Item = (&'static str, f64)>,
    ) -> Result<()> {
        let run_id = self.run_id.clone();
        self.commit(ceilings.into_iter().map(|(resource, giga_per_s)| {
            sqlx::query(
                "INSERT INTO ceilings (run_id, isa, threads, resource, giga_per_s)
                 VALUES (?, ?, ?, ?, ?)",
            )
            .bind(&run_id)
            .bind(isa)
            .bind(threads as i64)
            .bind(resource)
            .bind(giga_per_s)
        }))
    }

    /// Notes that the run is one part of a search, or that it wants each kernel's usual sizes.
    /// Call it before adding cases.
    pub fn set_scope(&mut self, shard: Option<Shard>, usual_sizes: bool) -> Result<()> {
        let statement = sqlx::query("UPDATE runs SET shard = ?, usual_sizes = ? WHERE id = ?");
        let shard = shard.map(|shard| shard.to_string());
        self.commit([statement.bind(shard).bind(usual_sizes).bind(self.run_id.clone())])
    }

    /// The rows of a query whose one parameter is the id of a case or a run.
    pub fn rows_about(&mut self, id: &str, sql: String) -> Result<Vec<SqliteRow>> {
        let query = sqlx::query(AssertSqlSafe(sql)).bind(id);
        let rows = self.runtime.block_on(query.fetch_all(&mut self.connection));
        rows.map_err(plain).with_context(|| trouble(&self.path))
    }

    fn commit(&mut self, statements: impl IntoIterator<Item = Statement>) -> Result<()> {
        let committed = self.runtime.block_on(async {
            let mut transaction = self.connection.begin_with("BEGIN IMMEDIATE").await?;
            for statement in statements {
                statement.execute(&mut *transaction).await?;
            }
            transaction.commit().await
        });
        committed.map_err(plain).with_context(|| trouble(&self.path))
    }
}

pub async fn connect(path: &Path) -> Result<SqliteConnection> {
    // An absolute path cannot be mistaken for a URI or for `:memory:`.
    let path = std::path::absolute(path)?;
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .busy_timeout(Duration::from_secs(60));
    let mut connection = SqliteConnection::connect_with(&options).await.map_err(plain)?;
    // The write lock keeps two tuners from migrating at once.
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await.map_err(plain)?;
    let (owner, tables): (i32, i64) = sqlx::query_as(
        "SELECT application_id, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id",
    )
    .fetch_one(&mut *transaction)
    .await
    .map_err(plain)?;
    ensure!(
        owner == APPLICATION_ID || (owner, tables) == (0, 0),
        "it belongs to another program; name another file with --db"
    );
    // Reading the schema does not show a damaged page, and writing would spread the damage.
    let check = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&mut *transaction);
    let verdict: String = check.await.map_err(plain)?;
    ensure!(verdict == "ok", "database disk image is malformed; name another file with --db");
    match schema::migrator().run(&mut *transaction).await {
        Err(MigrateError::VersionMissing(version)) => bail!(
            "a newer nibblesmith wrote it (schema {version}); update, or name another file with --db"
        ),
        other => other?,
    }
    transaction.commit().await.map_err(plain)?;
    Ok(connection)
}

fn add_kernel(kernel: &Kernel) -> Statement {
    sqlx::query(
        "INSERT OR IGNORE INTO kernels (fingerprint, signature, activations, generator)
         VALUES (?, ?, ?, ?)",
    )
    .bind(kernel.fingerprint())
    .bind(kernel.signature.to_string())
    .bind(kernel.activations().name())
    .bind(GENERATOR_VERSION)
}

/// SQLite's own words, which sqlx would repeat at each level of the error.
pub fn plain(error: sqlx::Error) -> anyhow::Error {
    match error.as_database_error() {
        Some(error) => anyhow::Error::msg(error.message().to_owned()),
        None => error.into(),
    }
}

fn trouble(path: &Path) -> String {
    format!("cannot use the database {}", path.display())
}

pub fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
