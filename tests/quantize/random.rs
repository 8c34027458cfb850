//! Declarations that nobody thought of. `NIBBLESMITH_TEST_SEEDS=100..400` tries others.

use fastrand::Rng;

use crate::user::Parsed;
use crate::{bell, error};
use nibblesmith_check::declarations::random_scheme;
use nibblesmith_check::seeds;

#[test]
fn random_schemes_beat_stretching_their_levels_over_the_block() {
    for mut rng in seeds(0..48).map(Rng::with_seed) {
        let (source, levels) = random_scheme(&mut rng);
        let extreme = |pick: fn(f32, f32) -> f32| levels.iter().copied().reduce(pick).unwrap();
        let ends = extreme(f32::min).abs().min(extreme(f32::max)).max(0.3);
        let scheme = Parsed::new(&source).unwrap_or_else(|error| panic!("{source}: {error}"));

        let block = scheme.block();
        let size = 10f32.powi(rng.i32(-1..=2));
        let values: Vec<f32> =
            bell(20 * block, rng.u64(..)).iter().map(|value| size * value).collect();
        let stretched = values.chunks(block).flat_map(|block| {
            let scale = block.iter().fold(0f32, |peak, value| peak.max(value.abs())) / ends;
            let weights = levels.iter().map(move |level| scale * level);
            block.iter().map(move |value| {
                weights
                    .clone()
                    .min_by(|a, b| (a - value).abs().total_cmp(&(b - value).abs()))
                    .unwrap()
            })
        });
        let bound = 1.1 * error(&values, &stretched.collect::<Vec<_>>());
        for importance in [None, Some(&vec![2.0; block][..])] {
            let error = error(&values, &scheme.round_trip(&values, importance).unwrap());
            assert!(error <= bound, "{error} against {bound} for {source}");
        }
        scheme.assert_finite_on_hard_blocks(&source);
    }
}

/// Whatever the front end accepts, the quantizer takes or refuses, and never panics on.
#[test]
fn arbitrary_formulas_are_quantized_or_refused() {
    fn formula(rng: &mut Rng, depth: u32) -> String {
        let leaves = ["0", "3", "0.5", "d", "e", "w", "s[i / 4]", "s[0]", "(s[1] & 3)", "(i / 4)"];
        match if depth == 0 { 0 } else { rng.u8(..8) } {
            0..3 => rng.choice(leaves).unwrap().into(),
            3 => format!("(if s[0] > 0 {{ {} }} else {{ {} }})", formula(rng, 0), formula(rng, 0)),
            _ => {
                let operator = rng.choice(['*', '*', '+', '-', '/']).unwrap();
                format!("({} {operator} {})", formula(rng, depth - 1), formula(rng, depth - 1))
            }
        }
    }
    let (values, mut quantized, mut tried) = (crate::hard_blocks(8), 0, 0);
    for mut rng in seeds(0..150).map(Rng::with_seed) {
        let [scale, zero, offset] = [2, 0, 2].map(|depth| formula(&mut rng, depth));
        let source = format!(
            "#[scheme(block = 8, value = {scale} * (q[i] - {zero}) + {offset})]
             #[unpack(q: [i3; 8] = |i| qs[i], s: [i3; 2] = |g| ss[g])]
             #[repr(C)] struct S {{ e: f32, d: f16, w: u16, ss: [u8; 4], qs: [u8; 8] }}"
        );
        let decoded = Parsed::new(&source).map(|scheme| scheme.round_trip(&values, None));
        quantized += usize::from(decoded.is_ok_and(|decoded| decoded.is_ok()));
        tried += 1;
    }
    assert!(5 * quantized > tried, "only {quantized} of {tried} declarations were quantized");
}
