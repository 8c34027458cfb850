//! Help, completions and hints.

use crate::sandbox::Sandbox;

#[test]
fn help_ends_with_the_commands_own_examples() {
    let help = Sandbox::without_rustc().run("db prune --help").succeeds().stdout;
    let examples = help.split_once("Examples:\n").unwrap().1;
    assert!(examples.lines().all(|line| line.starts_with("  nibblesmith db prune")), "{help}");
}

#[test]
fn a_misspelt_name_gets_a_hint() {
    let sandbox = Sandbox::without_rustc();
    sandbox.run("bench --scheme iq4_ln").fails(2, "did you mean `iq4_nl`?");
    sandbox.run("bench --isa protable").fails(2, "did you mean `portable`?");
}

#[test]
fn every_shell_gets_a_script_without_the_hidden_command() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script =
            Sandbox::without_rustc().run(&format!("completions {shell}")).succeeds().stdout;
        let object =
            &Sandbox::without_rustc().run(&format!("completions {shell} --json")).json()[0];
        assert_eq!(object["script"].as_str().unwrap().trim_end(), script.trim_end());
        assert!(script.contains("older-than") && !script.contains("worker"), "{shell}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_commands_flags_and_names() {
    let sandbox = Sandbox::without_rustc();
    let script = sandbox.run("completions bash").succeeds().stdout;
    for (typed, offered) in
        [("db me", "merge"), ("report --com", "--compare"), ("tune --scheme iq4_n", "iq4_nl")]
    {
        let press_tab = format!(
            "COMP_WORDS=(nibblesmith {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _nibblesmith nibblesmith ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        sandbox.write("tab.sh", format!("{script}\n{press_tab}"));
        let output = sandbox.command("bash", "tab.sh").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), offered);
    }
}
