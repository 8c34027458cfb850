//! Declarations that nobody thought of. `NIBBLESMITH_TEST_SEEDS=100..400` tries others.

use fastrand::Rng;

use crate::user::Parsed;
use crate::{bell, error};

fn seeds(usual: &str) -> impl Iterator<Item = Rng> {
    let seeds = std::env::var("NIBBLESMITH_TEST_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("a range of seeds");
    (first.parse().unwrap()..end.parse().unwrap()).map(Rng::with_seed)
}

/// Lays fields out in one stream of bits, with gaps, reversed orders and inverted bits.
struct Builder<'a> {
    rng: &'a mut Rng,
    block: usize,
    bits: usize,
    fields: Vec<String>,
}

impl Builder<'_> {
    /// Declares a field with a value for each `group` weights, and returns how `value` reads it.
    fn field(&mut self, ty: &str, width: usize, group: usize) -> String {
        let (name, count) = (format!("f{}", self.fields.len()), self.block / group);
        let index = if self.rng.bool() { "j".into() } else { format!("({} - j)", count - 1) };
        let (first, flip) =
            (self.bits + self.rng.usize(..3), self.rng.u8(..) * u8::from(self.rng.bool()));
        self.fields.push(format!(
            "{name}: [{ty}; {count}] = |j| bits(raw, {first} + {width} * {index}) ^ {flip}"
        ));
        self.bits = first + width * count;
        format!("{name}[i / {group}]")
    }

    fn group(&mut self) -> usize {
        let groups: Vec<_> =
            (8..=self.block).step_by(4).filter(|group| self.block.is_multiple_of(*group)).collect();
        self.rng.choice(groups).unwrap()
    }

    /// A float, perhaps times an integer.
    fn factor(&mut self) -> String {
        let (ty, width) = self.rng.choice([("f16", 16), ("bf16", 16), ("f32", 32)]).unwrap();
        let (group, small) = (self.group(), self.rng.usize(5..=8));
        if self.rng.bool() {
            return self.field(ty, width, group);
        }
        let small_type = format!("{}{small}", self.rng.choice(['u', 'i']).unwrap());
        format!("{} * {}", self.field(ty, width, self.block), self.field(&small_type, small, group))
    }
}

#[test]
fn random_schemes_beat_stretching_their_levels_over_the_block() {
    for mut rng in seeds("0..48") {
        let (block, width) = (rng.choice([8, 16, 24, 32, 48, 64]).unwrap(), rng.usize(1..=8));
        let (count, is_table) = (1 << width, rng.bool());
        let mut levels: Vec<f32> = (0..count).map(|code| (code - count / 2) as f32).collect();
        if is_table {
            levels.iter_mut().for_each(|level| *level += 0.3 + 0.4 * rng.f32());
        }
        let ends = levels[0].abs().min(levels[levels.len() - 1]).max(0.3);
        rng.shuffle(if is_table { &mut levels } else { &mut [] });

        let mut builder = Builder { rng: &mut rng, block, bits: 0, fields: Vec::new() };
        let code = builder.field(&format!("u{width}"), width, 1);
        let mut level =
            if is_table { format!("T[{code}]") } else { format!("{code} - {}", count / 2) };
        if width > 2 && builder.rng.u8(..3) == 0 {
            let group = builder.group();
            level = format!(
                "{level} - {}",
                builder.field(&format!("i{}", width - 1), width - 1, group)
            );
        }
        let mut value = format!("{} * ({level})", builder.factor());
        if builder.rng.u8(..3) == 0 {
            value =
                format!("{value} {} {}", builder.rng.choice(['+', '-']).unwrap(), builder.factor());
        }
        let source = format!(
            "#[scheme(block = {block}, value = {value})] #[unpack({})]
             #[table(T: [f32; {count}] = {levels:?})] #[repr(C)] struct S {{ raw: [u8; {}] }}",
            builder.fields.join(", "),
            builder.bits.div_ceil(8)
        );
        let scheme = Parsed::new(&source).unwrap_or_else(|error| panic!("{source}: {error}"));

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
    for mut rng in seeds("0..150") {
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
