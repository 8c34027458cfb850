//! `nibblesmith db`.

use std::fs;

use serde_json::{Value, json};

use crate::history::{self, DEFAULT, SEARCH, Search, WIDE, WIDEST, file};
use crate::sandbox::{DATABASE, QUICK, Sandbox};

fn column(sandbox: &Sandbox, arguments: &str, name: &str) -> Value {
    sandbox
        .run(&format!("db {arguments} --json"))
        .json()
        .iter()
        .map(|row| row[name].clone())
        .collect()
}

fn bytes(sandbox: &Sandbox) -> Vec<u8> {
    fs::read(sandbox.path(DATABASE)).unwrap()
}

fn contents(sandbox: &Sandbox) -> [String; 4] {
    ["timings", "best", "runs", "failures"]
        .map(|table| sandbox.run(&format!("db export {table}")).succeeds().stdout)
}

#[test]
fn the_list_has_the_newest_finished_search_of_each_problem() {
    let sandbox = history::with(&[
        SEARCH,
        Search { id: "second", days_ago: 4, times: &[(DEFAULT, 300.0), (WIDEST, 290.0)], ..SEARCH },
        Search { id: "killed", days_ago: 3, finished: false, ..SEARCH },
        Search { id: "other", scheme: "iq4_nl", device: "Beta 2", software: true, ..SEARCH },
    ]);
    assert_eq!(column(&sandbox, "list", "variant"), json!([WIDEST, WIDE]));
    assert_eq!(column(&sandbox, "list --scheme Q4K", "run_id"), json!(["second"]));
    assert_eq!(column(&sandbox, "list --device beta", "software"), json!([true]));
    assert_eq!(column(&sandbox, "runs", "id"), json!(["killed", "second", "other", "first"]));
    assert!(sandbox.run("db list").stdout.contains("Beta 2 (cpu, software, not a GPU)"));
    sandbox.run("db list --scheme iq4_ln").fails(2, "did you mean `iq4_nl`?");
    sandbox.run("db list --device alhpa").fails(2, "did you mean `Alpha`?");
    sandbox.run("db export winers").fails(2, "did you mean `winners`?");
}

#[test]
fn reading_creates_no_database() {
    let sandbox = Sandbox::without_rustc();
    for action in ["list", "export", "prune", "lock"] {
        sandbox.run(&format!("db {action}")).fails(1, "there is no such file");
    }
    assert!(!sandbox.path(".nibblesmith").exists());
}

#[test]
fn merging_gives_the_same_in_any_order_and_twice_and_leaves_the_sources() {
    let tuned = Sandbox::without_rustc();
    tuned.run(&format!("tune --scheme q4_0 --shape 1x32x64 {QUICK}")).succeeds();
    let sources = [
        tuned,
        history::with(&[SEARCH]),
        history::with(&[Search { id: "later", days_ago: 2, ..SEARCH }]),
    ];
    let (before, [a, b, c]) = (sources.each_ref().map(bytes), sources.each_ref().map(file));

    let (at_once, in_steps) = (Sandbox::without_rustc(), Sandbox::without_rustc());
    at_once.run(&format!("db merge {a} {b} {c}")).succeeds();
    for sources in [format!("{c} {c}"), format!("{b} {a}"), DATABASE.into()] {
        in_steps.run(&format!("db merge {sources}")).succeeds();
    }
    let again = column(&in_steps, &format!("merge {} {a}", file(&at_once)), "added");
    assert!(again.as_array().unwrap().iter().all(|added| added == 0), "{again}");
    assert_eq!(contents(&at_once), contents(&in_steps));
    let count = |sandbox: &Sandbox| sandbox.sql("SELECT variant FROM timings").len();
    assert_eq!(count(&at_once), sources.iter().map(count).sum::<usize>());
    assert!(sources.each_ref().map(bytes) == before);

    at_once.run("db lock --scheme q4_0").succeeds();
    assert_eq!(at_once.read("nibblesmith.lock"), sources[0].read("nibblesmith.lock"));
}

#[test]
fn one_bad_source_stops_the_whole_merge() {
    let good = history::with(&[Search { id: "good", ..SEARCH }]);
    let target = history::with(&[SEARCH]);
    let before = bytes(&target);
    let refuses = |bad: &Sandbox, message| {
        let unchanged = bytes(bad);
        target.run(&format!("db merge {} {}", file(&good), file(bad))).fails(1, message);
        assert!(bytes(&target) == before && bytes(bad) == unchanged);
    };
    for (damage, message) in [
        ("PRAGMA application_id = 7", "belongs to another program"),
        (
            "UPDATE _sqlx_migrations SET version = 9999 WHERE version = 2",
            "a newer nibblesmith wrote it",
        ),
        (
            "PRAGMA foreign_keys = OFF; DELETE FROM runs",
            "1 of its rows refer to rows that it lacks",
        ),
        ("DROP TABLE peers", "no such table"),
        // Found only within the target's transaction, after other tables were copied.
        ("UPDATE runs SET device = 'edited'", "in `runs`, 1 of its rows differ"),
    ] {
        let bad = history::with(&[SEARCH]);
        bad.sql(damage);
        refuses(&bad, message);
    }
    let (bad, mut scrambled) = (Sandbox::without_rustc(), before.clone());
    let id = scrambled.windows(10).position(|window| window == b"firstfirst").unwrap();
    scrambled[id] = b'w';
    for (contents, message) in [
        (&before[..before.len() / 2], "malformed"),
        (&scrambled, "it is corrupt"),
        (b"some notes", "not a database"),
        (b"", "it is empty"),
    ] {
        bad.write(DATABASE, contents);
        refuses(&bad, message);
    }
}

#[test]
fn no_command_writes_to_a_database_with_damage_that_opening_misses() {
    let (sandbox, sound) = (history::with(&[SEARCH]), history::with(&[]));
    let mut damaged = bytes(&sandbox);
    let id = damaged.windows(10).position(|window| window == b"firstfirst").unwrap();
    damaged[id] = b'w';
    sandbox.write(DATABASE, &damaged);
    sandbox.write("peer.jsonl", r#"{"peer":"a","format":"b","m":1,"n":1,"k":1,"median_us":1}"#);
    for command in ["import peer.jsonl", &format!("merge {}", file(&sound)), "prune"] {
        sandbox.run(&format!("db {command}")).fails(1, "it is corrupt");
        assert!(bytes(&sandbox) == damaged, "{command}");
    }
}

#[test]
fn a_database_of_the_first_schema_is_read_but_not_migrated() {
    let old = history::with(&[SEARCH]);
    old.sql(history::UNDO_FOURTH_MIGRATION);
    old.sql(
        "DROP VIEW attempts; DROP TABLE peers; DROP TABLE ceilings;
         ALTER TABLE runs DROP shard;
         DROP VIEW timings; ALTER TABLE cases DROP conv; ALTER TABLE cases DROP repeat;
         CREATE VIEW timings AS SELECT * FROM measurements;
         DELETE FROM _sqlx_migrations WHERE version > 1",
    );
    let (before, target) = (bytes(&old), Sandbox::without_rustc());
    target.run(&format!("db merge {}", file(&old))).succeeds();
    assert_eq!(column(&target, "list", "variant"), json!([WIDE]));
    assert!(bytes(&old) == before);
}

#[test]
fn a_source_that_was_killed_within_a_commit_gives_what_it_had_committed() {
    use sqlx::Connection;
    let (writer, killed) = (history::with(&[SEARCH]), Sandbox::without_rustc());
    let journal = format!("{DATABASE}-journal");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let options = sqlx::sqlite::SqliteConnectOptions::new().filename(writer.path(DATABASE));
        let mut connection = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
        // With so small a cache, the changes reach the file before the commit.
        let unfinished = "PRAGMA cache_size = 1; BEGIN; DELETE FROM winners;
            UPDATE measurements SET compiler = hex(zeroblob(200000))";
        sqlx::raw_sql(unfinished).execute(&mut connection).await.unwrap();
        for name in [DATABASE, &journal] {
            killed.write(name, fs::read(writer.path(name)).unwrap());
        }
    });
    let (before, target) = (bytes(&killed), Sandbox::without_rustc());
    target.run(&format!("db merge {}", file(&killed))).succeeds();
    assert_eq!(column(&target, "list", "variant"), json!([WIDE]));
    assert!(bytes(&killed) == before && killed.path(&journal).exists());
}

#[test]
fn shards_compete_by_their_gain_and_the_winner_is_locked() {
    let shard =
        |id, days_ago, shard, times| Search { id, days_ago, shard: Some(shard), times, ..SEARCH };
    let sandbox = history::with(&[
        Search { times: &[(DEFAULT, 100.0), (WIDE, 10.0)], ..SEARCH },
        shard("retried", 4, "2/2", &[(DEFAULT, 100.0), (WIDE, 20.0)]),
        shard("slow host", 3, "1/2", &[(DEFAULT, 200.0), (WIDEST, 120.0)]),
        shard("fast host", 2, "2/2", &[(DEFAULT, 100.0), (WIDE, 80.0)]),
        Search { id: "outdated", generator: 0, ..SEARCH },
    ]);
    sandbox.write("nibblesmith.lock", "version 1\ndevice other Kept\nabc 1x2x3 threads=1 kept\n");
    assert_eq!(column(&sandbox, "lock", "winners"), json!([1]));
    assert_eq!(
        Vec::from_iter(sandbox.locked().into_iter().map(|entry| entry.variant)),
        [WIDEST, "kept"]
    );
}

#[test]
fn locking_replaces_only_an_entry_that_was_beaten_on_a_quiet_machine() {
    let locked = |search: Search, present: &str| {
        let sandbox = history::with(&[search]);
        sandbox.sql("UPDATE runs SET usual_sizes = 1");
        sandbox.run("db lock").succeeds();
        let first = sandbox.locked().remove(0).note;
        let text = sandbox.read("nibblesmith.lock").replace(WIDE, present);
        sandbox.write("nibblesmith.lock", text.replace(&first, "q4_k"));
        let has_stayed = sandbox.run("db lock").succeeds().stderr.contains("1 entries stay");
        let [entry] = &sandbox.locked()[..] else { panic!("{:?}", sandbox.locked()) };
        assert_eq!(has_stayed, entry.variant == present);
        (entry.variant.clone(), first, sandbox.run("db list").stdout.contains("busy (80%)"))
    };
    let (quiet, busy) = ("q4_k (usual sizes)", "q4_k (usual sizes) (timed on a busy machine)");
    assert_eq!(locked(SEARCH, DEFAULT), (WIDE.into(), quiet.into(), false));
    assert_eq!(locked(SEARCH, WIDEST), (WIDEST.into(), quiet.into(), false));
    let disturbed = Search { busy_percent: Some(80.0), ..SEARCH };
    assert_eq!(locked(disturbed, DEFAULT), (DEFAULT.into(), busy.into(), true));
}

#[test]
fn names_stay_text() {
    let scheme = "=cmd|' /c calc'!A1\",\n\u{1b}[2J'); DROP TABLE runs; --";
    let source = history::with(&[Search { scheme, ..SEARCH }]);
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&format!("db merge {}", file(&source))).succeeds();
    assert_eq!(column(&sandbox, "export cases", "scheme"), json!([scheme]));
    let field = format!(",\"'{}\",", scheme.replace('"', "\"\""));
    assert!(sandbox.run("db export").succeeds().stdout.contains(&field));
    assert!(!sandbox.run("db list").succeeds().stdout.contains('\u{1b}'));
    sandbox.run("db export runs\";DROP/**/TABLE/**/runs").fails(2, "no table is named");
    sandbox.run("db lock").succeeds();
    assert_eq!(sandbox.locked().len(), 1);

    let forged = history::with(&[Search { device: "A\nabc 1x2x3 threads=1 forged", ..SEARCH }]);
    forged.run("db lock").fails(1, "a lock file cannot hold");
    assert!(!forged.path("nibblesmith.lock").exists());
}

#[test]
fn pruning_drops_what_is_stale_and_never_a_winner() {
    let sandbox = history::with(&[
        Search { id: "outdated", generator: 0, ..SEARCH },
        Search { id: "repeated", days_ago: 9, ..SEARCH },
        Search { id: "wider", days_ago: 8, times: &[(DEFAULT, 100.0), (WIDEST, 90.0)], ..SEARCH },
        Search { id: "winner", days_ago: 7, ..SEARCH },
        Search { id: "running", days_ago: 0, finished: false, ..SEARCH },
        Search { id: "overtaking", days_ago: 0, finished: false, ..SEARCH },
        Search { id: "elsewhere", days_ago: 90, device: "Beta 2", ..SEARCH },
    ]);
    let (before, left) = (bytes(&sandbox), || sandbox.sql("SELECT id FROM runs ORDER BY id"));
    assert_eq!(column(&sandbox, "prune --dry-run", "measurements"), json!([2, 2]));
    assert!(bytes(&sandbox) == before);
    assert_eq!(column(&sandbox, "prune", "cases"), json!([1, 1]));
    assert_eq!(left(), ["elsewhere", "overtaking", "running", "wider", "winner"]);
    assert_eq!(column(&sandbox, "prune --older-than 9d", "cases"), json!([0, 0, 0]));
    assert_eq!(column(&sandbox, "prune --older-than 0s", "cases"), json!([0, 0, 1]));
    assert_eq!(sandbox.sql("SELECT DISTINCT case_id FROM measurements ORDER BY 1"), left());
    assert_eq!(column(&sandbox, "list", "run_id"), json!(["winner", "elsewhere"]));
}

#[test]
fn pruning_keeps_times_that_were_not_taken_again() {
    let sandbox = history::with(&[
        Search { id: "cold", days_ago: 100, ..SEARCH },
        Search { id: "hot", days_ago: 99, ..SEARCH },
        Search { id: "recalled", days_ago: 2, ..SEARCH },
    ]);
    sandbox.sql(
        "UPDATE cases SET copies = 1 WHERE id = 'hot';
         DELETE FROM measurements WHERE case_id = 'recalled'",
    );
    assert_eq!(column(&sandbox, "prune --older-than 90d", "cases"), json!([0, 0, 1]));
    assert_eq!(sandbox.sql("SELECT id FROM cases ORDER BY id"), ["cold", "recalled"]);

    let sandbox = history::with(&[SEARCH, Search { id: "hot", days_ago: 2, ..SEARCH }]);
    sandbox.sql("UPDATE cases SET copies = 1 WHERE id = 'hot'");
    assert_eq!(column(&sandbox, "prune", "cases"), json!([0, 0]));
}

#[test]
fn peers_are_imported_once_and_a_bad_line_stops_all() {
    let sandbox = history::with(&[SEARCH]);
    let line = r#"{"peer":"ggml 0.26","format":"Q4_K","m":1,"n":1000,"k":1000,"layout":"CPU","median_us":160}"#;
    for (bad, message) in [
        (line.replace("160", "0"), "line 3: a time is from"),
        (line.replace("\"m\":1", "\"m\":0"), "line 3: a size is from"),
        (line.replace("peer", "name"), "line 3: missing field `peer`"),
        (line.replace("ggml 0.26", " "), "line 3: `peer` is empty"),
        (format!("[{line}]"), "line 3: each line must be one whole JSON object"),
    ] {
        sandbox.write("peer.jsonl", format!("{line}\n\n{bad}"));
        sandbox.run("db import peer.jsonl").fails(1, message);
    }
    sandbox.write("peer.jsonl", line.replace("\"layout\":\"CPU\"", "\"isa\":\"cuda-bf16\""));
    sandbox.run("db import peer.jsonl").fails(2, "name their GPU with --device");
    let spaced = line.replace("ggml 0.26", " ggml\u{a0}0.26 ");
    sandbox.write("peer.jsonl", format!("\u{feff}{line}\r\n{spaced}"));
    for added in [1, 0] {
        assert_eq!(column(&sandbox, "import peer.jsonl --device alpha", "added"), json!([added]));
    }
    assert_eq!(sandbox.sql("SELECT device FROM runs WHERE command = 'import'"), ["Alpha 9"]);
    assert_eq!(column(&sandbox, "export peers", "median_us"), json!([160.0]));
}
