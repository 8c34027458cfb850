//! Tensor schemes, codebooks and the other modes.

use nibblesmith_dsl::lock::FILE_NAME;

use crate::sandbox::{QUICK, Sandbox};

const NIBBLES: &str = "
    #[derive(Scheme)]
    #[scheme(g = k / group, value = scales[n][g] * (q - 8))]
    #[unpack(q: u4 = bits(codes[n], 4 * k))]
    struct Nibbles<'a> {
        group: usize,
        #[shape(N, K / 2)] codes: &'a [u8],
        #[shape(N, G)] scales: Floats<'a>,
    }";

#[test]
#[ignore = "long"]
fn each_kind_of_scheme_is_checked_and_timed() {
    let sandbox = Sandbox::new();
    sandbox.write("nibbles.rs", NIBBLES);
    for (flags, scheme, mode) in [
        (
            "--scheme nibbles.rs:group=64 --activations i16 --shape 1x20x200",
            "Nibbles:group=64",
            "i16",
        ),
        ("--scheme NF4 --shape 1x20x128", "bnb4:group=64,quant_map=nf4", "f32"),
        ("--scheme fp8_block --shape 1x20x130", "fp8block", "f32"),
        ("--scheme int8 --activations quantized --shape 1x20x70", "int8", "quantized"),
        ("--scheme iq2_xs --packing wide --shape 1x20x256", "iq2_xs-wide", "i8"),
        ("--scheme bf16 --shape 1x20x70", "bf16", "f32"),
    ] {
        let line = sandbox.run(&format!("bench --json {flags} {QUICK}")).json().remove(0);
        assert_eq!([&line["scheme"], &line["activations"]], [scheme, mode]);
    }
    assert!(!sandbox.path(FILE_NAME).exists());
    assert_eq!(
        sandbox.sql("SELECT format('%d', repeat) FROM cases WHERE scheme GLOB 'Nib*'"),
        ["2"]
    );
}

#[test]
fn a_tensor_schemes_size_follows_its_settings() {
    let sandbox = Sandbox::without_rustc();
    let line = sandbox.run("explain mlx:width=3,group=64,scales=f32 --json").json().remove(0);
    assert_eq!([&line["bits_per_weight"], &line["packed_bits_per_weight"]], [3.75, 3.75]);
    for (scheme, message) in [
        ("gptq:widht=4", "did you mean `width`?"),
        ("gptq:width=5", "one of [2, 3, 4, 8], not `5`"),
        ("gptq:group=0", "from 1 up"),
        ("gptq:4", "is no setting"),
        ("q4_0:group=64", "has no settings"),
        ("nf4 --activations i8", "use `f32`"),
    ] {
        sandbox.run(&format!("bench --scheme {scheme}")).fails(2, message);
    }
}
