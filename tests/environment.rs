//! The `NIBBLESMITH_*` variables. Each is read once, so each case runs in a child process.

use std::process::Command;

use nibblesmith::{Context, Kernel, formats::Q8_0};

#[derive(Kernel)]
#[kernel(weights = Q8_0)]
struct Linear;

/// Prints what the other tests look for.
#[test]
fn child() {
    match Linear::pack(&[0; 34], [1, 32]) {
        Ok(w) => println!("{} on {} threads", w.variant(1).isa(), Context::new().threads()),
        Err(error) => println!("refused: {error}"),
    }
}

fn check(variables: &[(&str, &str)], expected: &str) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    for name in ["NIBBLESMITH_ISA", "NIBBLESMITH_THREADS", "NIBBLESMITH_LOCK"] {
        child.env(name, "");
    }
    child.args(["--exact", "child", "--nocapture"]).envs(variables.iter().copied());
    let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
    assert!(printed.contains(expected), "{variables:?}: {printed}");
}

#[test]
fn variables_choose_the_instruction_set_and_the_threads() {
    check(
        &[("NIBBLESMITH_ISA", "Portable"), ("NIBBLESMITH_THREADS", " 3 ")],
        "portable on 3 threads",
    );
}

#[test]
fn a_bad_value_makes_packing_fail_and_is_named() {
    for count in ["0", "1025", "many"] {
        check(
            &[("NIBBLESMITH_THREADS", count)],
            &format!("refused: NIBBLESMITH_THREADS is `{count}`"),
        );
    }
    check(&[("NIBBLESMITH_ISA", "mmx")], "refused: NIBBLESMITH_ISA: `mmx`");
    check(&[("NIBBLESMITH_LOCK", "absent.lock")], "refused: NIBBLESMITH_LOCK: absent.lock");
}

/// Running such an instruction set would be undefined behaviour.
#[test]
fn an_instruction_set_that_the_processor_lacks_is_refused() {
    for isa in nibblesmith_dsl::cpu::variant::Isa::ALL {
        let expected = match nibblesmith::internal::missing_features(isa)[..] {
            [] => format!("{isa} on "),
            _ => format!("refused: NIBBLESMITH_ISA asks for {isa}"),
        };
        check(&[("NIBBLESMITH_ISA", isa.name())], &expected);
    }
}
