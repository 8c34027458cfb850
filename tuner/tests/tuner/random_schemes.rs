//! Random declarations, derived in a user's crate, against their formulas as written.

use fastrand::Rng;
use nibblesmith_dsl::front::block::Scheme;

use crate::sandbox::Ran;
use crate::user_crate::user_crate;
use nibblesmith_check::declarations::random_scheme;
use nibblesmith_check::seeds;

#[test]
#[ignore = "long"]
fn derived_readers_and_kernels_give_what_the_formula_says() {
    let sources =
        Vec::from_iter(seeds(0..10).map(|seed| random_scheme(&mut Rng::with_seed(seed)).0));
    let block = |source| {
        format!(
            "{{ #[derive(Scheme)] {source}
                #[derive(Kernel)] #[kernel(weights = S, activations = [i8, f32])] #[tiling(m = 2, n = 16)]
                struct K;
                round_trip::print::<S, K>(); }}\n"
        )
    };
    let blocks = String::from_iter(sources.iter().map(block));
    let main = format!("mod round_trip; use nibblesmith::*; fn main() {{ {blocks} }}");
    let sandbox = user_crate("random", "", &main);
    sandbox.write("src/round_trip.rs", include_str!("fixtures/round_trip.rs"));
    let lines = Ran::from(sandbox.command(env!("CARGO"), "run --quiet").output().unwrap()).json();
    assert_eq!(lines.len(), sources.len());
    for (source, line) in sources.iter().zip(lines) {
        let scheme = Scheme::parse(&syn::parse_str(source).unwrap()).unwrap();
        let (bytes, results): (Vec<u8>, [Vec<f32>; 3]) = serde_json::from_value(line).unwrap();
        let blocks = bytes.chunks(scheme.block_bytes());
        let expected = Vec::from_iter(blocks.flat_map(|block| scheme.interpret(block)));
        for result in results {
            assert_eq!(result.len(), expected.len());
            // The weights are about 1, and may be rounded in another order.
            let wrong = result.iter().zip(&expected).find(|(a, b)| (*a - *b).abs() > 1e-4);
            assert_eq!(wrong, None, "{source}");
        }
    }
}
