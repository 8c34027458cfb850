//! What is stored, and which files are refused.

use std::fs;
use std::process::Stdio;

use crate::history::{self, DEFAULT, SEARCH, Search, WIDE, WIDEST};
use crate::sandbox::{DATABASE, QUICK, Ran, Sandbox};

fn tune() -> String {
    format!("tune --scheme q4_0 --shape 1x32x64 {QUICK}")
}

#[track_caller]
fn is_refused_untouched(sandbox: &Sandbox, message: &str) {
    let before = fs::read(sandbox.path(DATABASE)).unwrap();
    sandbox.run(&tune()).fails(1, message);
    assert!(fs::read(sandbox.path(DATABASE)).unwrap() == before);
}

#[test]
fn measurements_are_stored_with_their_key_and_runs_add_up() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune()).succeeds();
    sandbox.run(&tune().replace("tune", "bench")).succeeds();
    let (entry, device) = (&sandbox.locked()[0], nibblesmith::internal::device());
    assert_eq!(
        sandbox.sql(
            "SELECT DISTINCT concat_ws(' ', backend, device, fingerprint, isa, m, n, k, threads)
             FROM timings WHERE samples > 0 AND spread_us >= 0 AND best_us <= median_us"
        ),
        [format!("cpu {} {} portable 1 32 64 1", device.name, entry.fingerprint)]
    );
    assert_eq!(sandbox.sql("SELECT command FROM runs ORDER BY started_at"), ["tune", "bench"]);
    assert_eq!(sandbox.sql("SELECT variant FROM winners"), [entry.variant.as_str()]);
    assert_eq!(
        sandbox.sql("SELECT phase FROM measurements WHERE phase != 'heat' ORDER BY rowid"),
        ["final", "final", "alone"]
    );
}

#[test]
fn tuners_that_start_together_share_a_new_database_and_lock_file() {
    let sandbox = Sandbox::without_rustc();
    let tuners = ["1x32x64", "1x48x64", "1x64x64"].map(|shape| {
        let mut tuner = sandbox.tuner(&tune().replace("1x32x64", shape));
        tuner.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    for tuner in tuners {
        Ran::from(tuner.wait_with_output().unwrap()).succeeds();
    }
    assert_eq!(sandbox.sql("SELECT variant FROM winners").len(), 3);
    assert_eq!(sandbox.locked().len(), 3);
}

#[test]
fn released_migrations_never_change() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune()).succeeds();
    // With another checksum, every existing database would be refused. Add a migration instead.
    assert_eq!(
        sandbox.sql("SELECT substr(hex(checksum), 1, 16) FROM _sqlx_migrations ORDER BY version"),
        [
            "252E9B4F35E4E894",
            "BADCF8FCA91CE79A",
            "2824A80C59172D03",
            "9AA51D20DF3AD2F9",
            "89890B2B98A3BEE1"
        ]
    );
}

#[test]
fn a_database_from_before_the_load_was_measured_keeps_its_results() {
    let sandbox = Sandbox::without_rustc();
    let tune = tune() + " --strategy exhaustive";
    sandbox.run(&tune).succeeds();
    let third = include_str!("../../migrations/0003_geometry.sql");
    sandbox.sql(&format!(
        "{} {}",
        history::UNDO_FOURTH_MIGRATION,
        &third[third.find("CREATE VIEW best").unwrap()..]
    ));
    sandbox.run(&tune).fails(0, "the database had 1 of 1 results");
    assert_eq!(sandbox.sql("SELECT DISTINCT typeof(busy_percent) FROM timings"), ["null"]);
}

#[test]
fn a_busy_search_is_the_best_only_where_no_quiet_one_is_even_after_a_merge() {
    let times = &[(DEFAULT, 810.0), (WIDEST, 100.0)];
    let busy = Search { id: "busy", days_ago: 1, times, busy_percent: Some(25.0), ..SEARCH };
    let source = history::with(&[
        Search { busy_percent: Some(24.0), ..SEARCH },
        busy,
        Search { id: "alone", m: 2, ..busy },
        Search { id: "shard1", m: 3, shard: Some("1/2"), ..SEARCH },
        Search { id: "shard2", m: 3, shard: Some("2/2"), ..busy },
    ]);
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&format!("db merge {}", history::file(&source))).succeeds();
    for command in ["db export best --json", "db list --json"] {
        let mut best = sandbox.run(command).json();
        best.sort_by_key(|row| row["m"].as_u64());
        let best = best.iter().map(|row| (row["variant"].as_str(), row["busy_percent"].as_f64()));
        let expected = [(Some(WIDE), Some(24.0)), (Some(WIDEST), Some(25.0)), (Some(WIDE), None)];
        assert_eq!(Vec::from_iter(best), expected);
    }
}

#[test]
fn a_newer_database_is_refused() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune()).succeeds();
    sandbox.sql(
        "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
         VALUES (9999, 'future', TRUE, x'00', 0)",
    );
    is_refused_untouched(&sandbox, "a newer nibblesmith wrote it");
}

#[test]
fn a_corrupt_database_is_refused() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune()).succeeds();
    let whole = fs::read(sandbox.path(DATABASE)).unwrap();
    sandbox.write(DATABASE, &whole[..whole.len() / 2]);
    is_refused_untouched(&sandbox, "measurements.db: database disk image is malformed");
    sandbox.write(DATABASE, &whole);
    // Tuning would never read this table.
    let page = sandbox.sql("SELECT format('%d', rootpage) FROM sqlite_schema WHERE name = 'peers'");
    let mut damaged = whole.clone();
    damaged[4096 * (page[0].parse::<usize>().unwrap() - 1)..][..4096].fill(0xff);
    sandbox.write(DATABASE, damaged);
    is_refused_untouched(&sandbox, "measurements.db: database disk image is malformed");
    sandbox.write(DATABASE, "some notes");
    is_refused_untouched(&sandbox, "measurements.db: file is not a database");
}

#[test]
fn another_programs_database_is_refused() {
    let sandbox = Sandbox::without_rustc();
    sandbox.write(DATABASE, "");
    sandbox.sql("CREATE TABLE recipes (name TEXT)");
    is_refused_untouched(&sandbox, "belongs to another program");
}
