//! The `nibblesmith` command.

fn main() -> std::process::ExitCode {
    nibblesmith_tuner::run()
}
