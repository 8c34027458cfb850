//! Resuming, reusing measurements, shards, and a machine in trouble.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nibblesmith_dsl::lock::{FILE_NAME, Lock};

use crate::sandbox::{DATABASE, QUICK, Ran, Sandbox};

/// Without `rustc`, this problem has the default and four other candidates.
fn tune(flags: &str) -> String {
    format!("tune --json --scheme q4_0 --shape 8x32x64 {QUICK} --strategy exhaustive{flags}")
}

/// The variants that the newest run has timed, other than its default.
fn last_timed(sandbox: &Sandbox) -> Vec<String> {
    sandbox.sql(
        "SELECT DISTINCT variant FROM measurements JOIN cases ON id = case_id
         WHERE variant != default_variant
             AND run_id = (SELECT id FROM runs ORDER BY started_at DESC LIMIT 1) ORDER BY 1",
    )
}

#[test]
fn only_new_or_changed_candidates_are_timed_again() {
    let sandbox = Sandbox::without_rustc();
    let first = sandbox.run(&tune("")).json();
    let all = last_timed(&sandbox);
    assert_eq!(all.len(), 4);
    let lock = sandbox.read(FILE_NAME);
    fs::remove_file(sandbox.path(FILE_NAME)).unwrap();
    let again = sandbox.run(&tune(""));
    assert_eq!(sandbox.read(FILE_NAME), lock);
    assert!(again.stderr.contains("the database had 1 of 1 results"), "{}", again.stderr);
    assert_eq!((again.json(), last_timed(&sandbox)), (first.clone(), Vec::new()));

    let loser = all.iter().find(|variant| first[0]["variant"] != **variant).unwrap();
    let stored = fs::read(sandbox.path(DATABASE)).unwrap();
    for change in [
        "DELETE FROM measurements",
        "UPDATE measurements SET source_hash = 'old'",
        "INSERT INTO failures (id, run_id, fingerprint, variant, source_hash, compiler, kind, detail)
         SELECT DISTINCT '', run_id, fingerprint, variant, '', '', 'hang', '' FROM timings",
    ] {
        sandbox.write(DATABASE, &stored);
        sandbox.write(FILE_NAME, &lock);
        sandbox.sql(&format!("{change} WHERE variant = '{loser}'"));
        sandbox.run(&tune("")).succeeds();
        // The winner runs too, if the other comes near it.
        let mut timed = last_timed(&sandbox);
        timed.retain(|variant| first[0]["variant"] != *variant);
        assert_eq!(timed, [loser.as_str()], "{change}");
    }
    let changed = [("mib 0", "mib 1"), ("threads 1", "threads 2"), ("json", "json --fresh")];
    for other in changed.map(|(old, new)| tune("").replace(old, new)) {
        sandbox.run(&other).succeeds();
        assert_eq!(last_timed(&sandbox), all, "{other}");
    }
}

#[test]
fn a_case_that_does_not_fit_is_announced_and_gets_no_entry_and_others_keep_theirs() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune("")).succeeds();
    let lock = sandbox.read(FILE_NAME);
    let shapes = "--scheme q4_0 --shape 8x32x64 --shape 1x32x64";
    let run = |budget: &str| {
        let mut tune =
            sandbox.tuner(&format!("tune --json {shapes} {QUICK}").replace("20ms", budget));
        Ran::from(tune.env_remove("NIBBLESMITH_TEST_NO_DEADLINE").output().unwrap())
    };
    let ran = run("1ns");
    for note in
        ["about 1 of 2 cases will not fit", "q4_0 i8: 1x32x64", "1 of 2 cases were not timed"]
    {
        ran.fails(0, note);
    }
    let [earlier] = &ran.json()[..] else { panic!("only one case has a result") };
    assert_eq!((&earlier["m"], sandbox.read(FILE_NAME)), (&8.into(), lock));
    let check = sandbox.run(&format!("tune --check {shapes}"));
    assert!(check.status == Some(1) && check.stdout.contains("1x32x64"), "{}", check.stdout);

    assert_eq!(run("6s").json().len(), 2);
    assert_eq!(sandbox.sql("SELECT format('%d', m) FROM cases ORDER BY rowid")[..2], ["8", "1"]);
    assert_eq!(sandbox.locked().len(), 2);
}

#[test]
fn a_killed_tuner_leaves_whole_files_and_the_same_command_resumes() {
    resumes_after(|mut command| command.spawn().unwrap(), |tuner| tuner.kill().unwrap());
}

#[cfg(target_os = "linux")]
#[test]
fn so_does_ctrl_c() {
    use std::os::unix::process::{CommandExt, ExitStatusExt};

    let start = |tuner: Command| {
        // A shell's background job would hand down that the signal is ignored.
        let mut command = Command::new("env");
        command.arg("--default-signal=INT").arg(tuner.get_program()).args(tuner.get_args());
        for (name, value) in tuner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.current_dir(tuner.get_current_dir().unwrap()).stderr(Stdio::null());
        command.process_group(0).spawn().unwrap()
    };
    // A terminal signals the whole group, workers too.
    resumes_after(start, |tuner| {
        let kill = format!("kill -s INT -- -{}", tuner.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(tuner.wait().unwrap().signal(), Some(2));
    });
}

#[cfg(target_os = "linux")]
#[test]
fn time_under_ctrl_z_is_no_hang_no_sample_and_no_part_of_the_budget() {
    use std::os::unix::process::CommandExt;

    let sandbox = Sandbox::without_rustc();
    let mut tuner = sandbox
        .tuner(&format!("bench --scheme q4_0 --shape 1x32x64 {QUICK}").replace("20ms", "2s"));
    let tuner =
        tuner.stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0).spawn().unwrap();
    let signal = |name: &str| {
        let kill = format!("kill -s {name} -- -{}", tuner.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    };
    wait_for_samples(&sandbox, 1);
    signal("STOP");
    let before = drafted(&sandbox);
    // Longer than a worker may be silent.
    thread::sleep(Duration::from_secs(11));
    signal("CONT");
    Ran::from(tuner.wait_with_output().unwrap()).succeeds();
    assert!(sandbox.sql("SELECT kind FROM failures").is_empty());
    // Twenty samples fill the budget. Had the pause counted, it would have ended after five.
    let samples = sandbox.sql("SELECT format('%d', samples) FROM measurements");
    assert!(samples[0].parse::<usize>().unwrap() > 5 || before > 5, "{samples:?}");
}

/// The samples in the sandbox's drafts.
fn drafted(sandbox: &Sandbox) -> usize {
    let files = fs::read_dir(sandbox.path(".nibblesmith")).into_iter().flatten().flatten();
    let drafts = files.filter(|file| file.file_name().to_string_lossy().ends_with(".draft"));
    drafts.map(|file| fs::read_to_string(file.path()).unwrap_or_default().lines().count()).sum()
}

fn wait_for_samples(sandbox: &Sandbox, count: usize) {
    let start = Instant::now();
    while drafted(sandbox) < count && start.elapsed() < Duration::from_secs(120) {
        thread::sleep(Duration::from_millis(20));
    }
}

fn resumes_after(start: impl Fn(Command) -> Child, stop: impl Fn(&mut Child)) {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune("").replace("8x32x64", "1x32x64")).succeeds();
    let lock = sandbox.read(FILE_NAME);
    let command = tune(" --shape 8x48x64").replace("20ms", "3s");
    let count = |sql: &str| sandbox.sql(&format!("SELECT 'row' FROM {sql}")).len();
    // However late the signal comes, the tuner cannot have written the lock file.
    let guard = fs::File::create(sandbox.path(".nibblesmith/lock.guard")).unwrap();
    guard.lock().unwrap();
    let mut tuner = sandbox.tuner(&command);
    tuner.stderr(Stdio::null());
    let mut tuner = start(tuner);
    let start = Instant::now();
    while count("timings WHERE n = 48") == 0 && start.elapsed() < Duration::from_secs(120) {
        thread::sleep(Duration::from_millis(20));
    }
    stop(&mut tuner);
    tuner.wait().unwrap();
    guard.unlock().unwrap();
    assert_eq!(sandbox.sql("PRAGMA integrity_check"), ["ok"]);
    assert_eq!(sandbox.read(FILE_NAME), lock);
    let (finished, begun) =
        (count("timings WHERE m = 8 AND n = 32"), count("timings WHERE n = 48"));
    assert!(finished > 0 && begun > 0);
    let was_cut_short = count("winners") < 3;

    let winners = sandbox.run(&command).json();
    assert_eq!((winners.len(), count("failures")), (2, 0));
    for (winner, entry) in winners.iter().zip(&sandbox.locked()[1..]) {
        assert_eq!(winner["variant"], entry.variant);
    }
    assert_eq!(count("timings WHERE m = 8 AND n = 32"), finished);
    assert_eq!(count("timings WHERE n = 48") > begun, was_cut_short);
    assert_eq!(sandbox.locked().len(), 3);
}

#[test]
fn shards_divide_the_candidates_and_their_best_winner_is_locked() {
    let sandbox = Sandbox::without_rustc();
    let shards = [1, 2, 3].map(|index| {
        let line =
            sandbox.run(&tune(&format!(" --shard {index}/3 --db {index}.db"))).json().remove(0);
        let ratio = line["median_us"].as_f64().unwrap() / line["default_us"].as_f64().unwrap();
        (line["variant"].as_str().unwrap().to_owned(), ratio)
    });
    assert!(!sandbox.path(FILE_NAME).exists());
    sandbox.run("db merge 3.db 1.db 2.db 1.db").succeeds();
    let timed = sandbox.sql(
        "SELECT variant FROM measurements JOIN attempts USING (case_id)
         WHERE variant != default_variant GROUP BY variant, shard",
    );
    assert_eq!((timed.len(), BTreeSet::from_iter(&timed).len()), (4, 4));
    assert_eq!(sandbox.sql("SELECT shard FROM runs ORDER BY 1"), ["1/3", "2/3", "3/3"]);
    sandbox.run("db lock").succeeds();
    let best = shards.iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(sandbox.locked()[0].variant, best.0);
    sandbox.run(&tune("")).succeeds();
    sandbox.run(&tune("")).fails(0, "the database had 1 of 1 results");
    for shard in ["0/3", "4/3", "3"] {
        sandbox.run(&tune(&format!(" --shard {shard}"))).fails(2, "I from 1 to N");
    }
}

#[test]
fn a_busy_machine_gets_a_warning() {
    let (sandbox, is_over) = (Sandbox::without_rustc(), AtomicBool::new(false));
    let cores = thread::available_parallelism().unwrap().get();
    let output = thread::scope(|scope| {
        for _ in 0..3 * cores {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        let output = sandbox.tuner(&tune("")).env_remove("NIBBLESMITH_TEST_BUSY").output();
        is_over.store(true, Ordering::Relaxed);
        output
    });
    let ran = Ran::from(output.unwrap());
    ran.fails(0, "this machine is busy");
    assert_eq!(ran.json()[0]["busy"], true);
}

#[test]
fn a_quiet_run_times_again_what_a_busy_one_found() {
    let sandbox = Sandbox::without_rustc();
    let run = |percent: &str| {
        let mut tuner = sandbox.tuner(&tune("").replace(" --json", ""));
        let ran = Ran::from(tuner.env("NIBBLESMITH_TEST_BUSY", percent).output().unwrap());
        (ran.succeeds().stdout.contains("busy (80%)"), last_timed(&sandbox).len())
    };
    assert_eq!(["80", "60", "3", "80"].map(run), [(true, 4), (true, 0), (false, 4), (false, 0)]);
    let stored = "SELECT DISTINCT format('%d', busy_percent) FROM timings ORDER BY 1";
    assert_eq!(sandbox.sql(stored), ["3", "80"]);
}

/// Writes a lock file whose one entry has this variant and comment, and removes the database.
fn check_in(sandbox: &Sandbox, variant: &str, note: &str) -> String {
    sandbox.run(&tune("")).succeeds();
    let mut lock = Lock::read(&sandbox.path(FILE_NAME)).unwrap();
    let entry = &mut lock.devices.values_mut().next().unwrap()[0];
    (entry.variant, entry.note) = (variant.into(), note.into());
    sandbox.write(FILE_NAME, lock.to_string());
    fs::remove_file(sandbox.path(DATABASE)).unwrap();
    lock.to_string()
}

/// A variant of a default tile, which is no candidate for eight rows.
const PRUNED: &str = "portable_1x16_direct_k32";

#[test]
fn the_present_entry_is_in_every_final() {
    let sandbox = Sandbox::without_rustc();
    let lock = check_in(&sandbox, PRUNED, "q4_0");
    for flags in ["guided", "random --fresh", "exhaustive", "exhaustive", "guided --shard 2/2"] {
        sandbox.write(FILE_NAME, &lock);
        let winner = sandbox.run(&tune("").replace("exhaustive", flags)).json().remove(0);
        let finalists = sandbox.sql(
            "SELECT variant FROM timings WHERE phase = 'final'
                 AND run_id = (SELECT id FROM runs ORDER BY started_at DESC LIMIT 1)",
        );
        let is_finalist = |variant: &str| finalists.iter().any(|finalist| finalist == variant);
        assert!(is_finalist(PRUNED) || winner["variant"] == PRUNED, "{flags}");
        assert!(is_finalist(winner["variant"].as_str().unwrap()) || finalists.is_empty());
    }
}

#[test]
fn an_entry_stays_if_it_cannot_be_timed_or_the_machine_is_busy() {
    let sandbox = Sandbox::without_rustc();
    let lock = check_in(&sandbox, "portable_1x64_direct_k64", "q4_0");
    sandbox.run(&tune("")).fails(0, "keeps 1 of its entries");
    assert_eq!(sandbox.read(FILE_NAME), lock);

    let sandbox = Sandbox::without_rustc().with_variable("NIBBLESMITH_TEST_BUSY", "80");
    // Any rewrite of the entry would change its comment.
    for (note, stays) in [("ours", true), ("ours (timed on a busy machine)", false)] {
        let lock = check_in(&sandbox, PRUNED, note);
        sandbox.run(&tune("")).succeeds();
        assert_eq!(sandbox.read(FILE_NAME) == lock, stays);
    }
}

#[test]
fn a_case_gets_its_own_entry_if_its_neighbours_cannot_be_timed() {
    let sandbox = Sandbox::without_rustc();
    check_in(&sandbox, "portable_1x64_direct_k64", "q4_0");
    sandbox.run(&tune("").replace("8x32x64", "8x48x64")).succeeds();
    sandbox.run("tune --check --scheme q4_0 --shape 8x32x64 --shape 8x48x64").succeeds();
}

#[cfg(target_os = "linux")]
#[test]
fn the_present_entry_outlives_one_killed_worker() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune("")).succeeds();
    let default = &sandbox.sql("SELECT default_variant FROM cases")[0];
    check_in(&sandbox, default, "q4_0");
    // This shard has no other candidate, so the worker can only be timing the entry.
    let mut tuner = sandbox.tuner(&tune(" --shard 64/64").replace("20ms", "1h"));
    let tuner = tuner.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_for_samples(&sandbox, 1);
    let kill = format!("kill -9 $(cat /proc/{}/task/*/children)", tuner.id());
    Command::new("sh").args(["-c", &kill]).status().unwrap();
    assert_eq!(Ran::from(tuner.wait_with_output().unwrap()).json()[0]["variant"], *default);
    assert!(sandbox.sql("SELECT kind FROM failures").is_empty());
}

#[test]
fn db_lock_does_not_count_a_later_search_for_an_earlier_winner() {
    let sandbox = Sandbox::without_rustc();
    let lock = check_in(&sandbox, PRUNED, "q4_0");
    fs::remove_file(sandbox.path(FILE_NAME)).unwrap();
    sandbox.run(&tune("")).succeeds();
    sandbox.write(FILE_NAME, &lock);
    let sandbox = sandbox.with_variable("NIBBLESMITH_TEST_BUSY", "80");
    sandbox.run(&tune("")).succeeds();
    sandbox.run("db lock").fails(0, "1 entries stay");
    assert_eq!(sandbox.read(FILE_NAME), lock);
}

#[cfg(target_os = "linux")]
#[test]
fn a_disk_that_takes_no_more_is_an_error_and_spoils_nothing() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run(&tune("")).succeeds();
    let files = || [DATABASE, FILE_NAME].map(|name| fs::read(sandbox.path(name)).unwrap());
    let before = files();
    // With the signal ignored, writing past the limit fails as it does on a full disk.
    sandbox.write("full.sh", "trap '' XFSZ; ulimit -f 4; exec \"$TUNER\" \"$@\"");
    let mut shell = sandbox.command("sh", &format!("full.sh {}", tune(" --fresh")));
    let ran = Ran::from(shell.env("TUNER", env!("CARGO_BIN_EXE_nibblesmith")).output().unwrap());
    ran.fails(1, "cannot use the database");
    assert!(files() == before);
}

#[cfg(target_os = "linux")]
#[test]
fn a_folder_that_takes_no_files_is_refused_before_anything_is_timed() {
    let sandbox = Sandbox::without_rustc();
    let mut tuner = sandbox.tuner(&tune(" --db"));
    // Permissions would not stop root.
    tuner.arg(sandbox.path(DATABASE)).current_dir("/proc");
    Ran::from(tuner.output().unwrap()).fails(1, "cannot write /proc/nibblesmith.lock");
    assert!(!sandbox.path(DATABASE).exists());
}

#[test]
fn the_samples_of_a_stage_that_a_kill_cut_short_are_kept() {
    let sandbox = Sandbox::without_rustc().with_variable("NIBBLESMITH_TEST_BUSY", "80");
    // Its one stage would last an hour.
    let bench =
        |budget| format!("bench --scheme q4_0 --shape 1x32x64 {QUICK}").replace("20ms", budget);
    let mut tuner = sandbox.tuner(&bench("1h")).stderr(Stdio::null()).spawn().unwrap();
    wait_for_samples(&sandbox, 3);
    let exported = || sandbox.run("db export --json").json();
    let while_running = exported();
    tuner.kill().unwrap();
    tuner.wait().unwrap();
    let (samples, kept) = (drafted(&sandbox), exported());
    assert!(while_running.is_empty() && samples >= 3);
    assert_eq!((&kept[0]["samples"], &kept[0]["busy_percent"]), (&samples.into(), &80.0.into()));
    sandbox.run(&bench("20ms")).succeeds();
    assert!(drafted(&sandbox) == 0 && exported().contains(&kept[0]));
}
