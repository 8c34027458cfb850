//! `nibblesmith verify`. The tests beside its design show what that covers.

use crate::sandbox::Sandbox;

#[test]
#[ignore = "long"]
fn a_bare_verify_compiles_and_checks_without_a_writable_folder() {
    let sandbox = Sandbox::new();
    sandbox.write(".nibblesmith", "in the way");
    let ran = sandbox.run("verify --json --activations quantized --isa portable --threads 2");
    assert!(ran.stderr.contains("left out modes: i8, i16, f32\n"), "{}", ran.stderr);
    let lines = ran.json();
    assert!(lines.iter().all(|line| line["passed"] != 0 && line["failed"] == 0));
    assert!(lines.iter().any(|line| line["scheme"] == "int8"));
    assert!(lines.iter().any(|line| line["op"] == "conv"));
}

#[test]
fn without_rustc_a_bare_verify_checks_what_it_carries_and_names_the_rest() {
    let sandbox = Sandbox::without_rustc();
    let ran = sandbox.run("verify --activations i8 --isa portable --threads 1").succeeds();
    let row = Vec::from_iter(ran.stdout.lines().nth(1).unwrap().split_whitespace());
    assert!(matches!(row[..], ["portable", "i8", _, passed, "0"] if passed != "0"), "{row:?}");
    for name in ["compact codebooks", "groups of tensor schemes", "convolutions", "epilogues"] {
        assert!(ran.stderr.contains(name), "{}", ran.stderr);
    }
    assert!(!ran.stderr.contains("stored codes"), "{}", ran.stderr);
    sandbox.run("verify --activations i16").fails(1, "rustc was not found");
}
