//! The migrations that define the database. They are listed here because `sqlx::migrate!` would
//! build sqlx and SQLite a second time, for the macro.

use sqlx::SqlStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

/// The description and text of each file of `tuner/migrations`, from version 1 on.
const MIGRATIONS: [(&str, &str); 5] = [
    ("measurements", include_str!("../../migrations/0001_measurements.sql")),
    ("reports", include_str!("../../migrations/0002_reports.sql")),
    ("geometry", include_str!("../../migrations/0003_geometry.sql")),
    ("busy", include_str!("../../migrations/0004_busy.sql")),
    ("mixes", include_str!("../../migrations/0005_mixes.sql")),
];

pub fn migrator() -> Migrator {
    let migration = |(version, (description, sql)): (i64, (&'static str, _))| {
        let sql = SqlStr::from_static(sql);
        Migration::new(version, description.into(), MigrationType::Simple, sql, false)
    };
    Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn every_file_is_listed() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/migrations");
        for Migration { version, description, sql, .. } in migrator().iter() {
            let file = format!("{folder}/{version:04}_{description}.sql");
            assert_eq!(fs::read_to_string(file).unwrap(), sql.as_str());
        }
        assert_eq!(fs::read_dir(folder).unwrap().count(), MIGRATIONS.len());
    }
}
