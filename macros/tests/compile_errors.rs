//! Pins the message of each wrong declaration. `TRYBUILD=overwrite` rewrites the `.stderr` files.

#[test]
fn wrong_declarations_say_what_to_do() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
