//! Build, tune and build again, in a crate with a scheme of its own.

use std::path::Path;

use nibblesmith_dsl::lock::FILE_NAME;

use crate::sandbox::{QUICK, Ran, Sandbox};

/// A line of the program's output.
#[derive(Debug, PartialEq)]
struct Report {
    variant: String,
    tuned: bool,
    result: String,
}

pub fn user_crate(name: &str, features: &str, main: &str) -> Sandbox {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let sandbox = Sandbox::new();
    let manifest = format!(
        "[package]\nname = {name:?}\nedition = \"2024\"\n\
         [dependencies]\nnibblesmith = {{ path = {repository:?}, features = [{features}] }}\n\
         [profile.dev]\ndebug = false\n[workspace]\n"
    );
    sandbox.write("Cargo.toml", manifest);
    // The versions in this lock file are already downloaded.
    sandbox.write("Cargo.lock", std::fs::read(repository.join("Cargo.lock")).unwrap());
    sandbox.write("src/three_bit.rs", include_str!("fixtures/three_bit.rs"));
    sandbox.write("src/main.rs", main);
    sandbox
}

fn build_and_run(sandbox: &Sandbox) -> Vec<Report> {
    let mut cargo = sandbox.command(env!("CARGO"), "run --quiet");
    let ran = Ran::from(cargo.env("NIBBLESMITH_ISA", "portable").output().unwrap()).succeeds();
    let report = |line: &str| {
        let words: Vec<&str> = line.split(' ').collect();
        Report { variant: words[0].into(), tuned: words[1] == "true", result: words[2].into() }
    };
    ran.stdout.lines().map(report).collect()
}

#[test]
#[ignore = "long"]
fn the_next_build_runs_the_winners() {
    let sandbox = user_crate("cycle", "", include_str!("fixtures/program.rs"));
    let untuned = build_and_run(&sandbox);
    assert!(untuned.iter().all(|report| !report.tuned), "{untuned:?}");

    let winners = sandbox.run(&format!("tune --json --shape 2x48x128 {QUICK}")).json();
    let tuned = build_and_run(&sandbox);
    assert_eq!((winners.len(), tuned.len()), (2, 2));
    for (index, kernel) in ["Linear", "Narrow"].into_iter().enumerate() {
        assert_eq!(winners[index]["kernel"], kernel);
        let variant = winners[index]["variant"].as_str().unwrap().to_owned();
        assert!(
            sandbox
                .locked()
                .iter()
                .any(|entry| entry.variant == variant && entry.note.starts_with(kernel))
        );
        assert_eq!(
            tuned[index],
            Report { variant, tuned: true, result: untuned[index].result.clone() }
        );
    }
    assert!(tuned[1].variant.starts_with("portable_2x32_direct"), "{tuned:?}");

    std::fs::remove_file(sandbox.path(FILE_NAME)).unwrap();
    assert_eq!(build_and_run(&sandbox), untuned);
    sandbox.run("db lock").succeeds();
    let tuned = build_and_run(&sandbox);
    assert!(tuned.iter().all(|report| report.tuned), "{tuned:?}");

    let no_default = "portable_1x64_direct_k64";
    sandbox.write(FILE_NAME, sandbox.read(FILE_NAME).replace(&tuned[0].variant, no_default));
    let expected =
        Report { variant: no_default.into(), tuned: true, result: untuned[0].result.clone() };
    assert_eq!(build_and_run(&sandbox)[0], expected);
    let timed =
        sandbox.run(&format!("bench --json --scheme linear --shape 2x48x128 {QUICK}")).json();
    assert_eq!(timed[0]["variant"], no_default);
}

#[test]
#[ignore = "long"]
fn a_crate_that_does_not_compile_is_an_error_with_cargos_words() {
    let sandbox = user_crate("faulty", "", "fn main() { undefined_function() }");
    let ran = sandbox.run(&format!("tune {QUICK}"));
    ran.fails(1, "`cargo check` failed");
    ran.fails(1, "undefined_function");
    assert!(!sandbox.path(FILE_NAME).exists());
    let source = sandbox.run("emit --scheme src/three_bit.rs").succeeds().stdout;
    assert!(source.contains("fn tile_"), "a scheme's file needs no working crate");
}
