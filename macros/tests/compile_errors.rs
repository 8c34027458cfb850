//! Pins the message of each wrong declaration. This rewrites the `.stderr` files:
//! `TRYBUILD=overwrite cargo test --test compile_errors -- --ignored`.

#[test]
#[ignore = "long"]
fn wrong_declarations_say_what_to_do() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
