//! Random block schemes.

use fastrand::Rng;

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

/// The attributes and struct of a scheme `S`, and its levels.
pub fn random_scheme(rng: &mut Rng) -> (String, Vec<f32>) {
    let (block, width) = (rng.choice([8, 16, 24, 32, 48, 64]).unwrap(), rng.usize(1..=8));
    let (count, is_table) = (1 << width, rng.bool());
    let mut levels: Vec<f32> = (0..count).map(|code| (code - count / 2) as f32).collect();
    if is_table {
        levels.iter_mut().for_each(|level| *level += 0.3 + 0.4 * rng.f32());
    }
    rng.shuffle(if is_table { &mut levels } else { &mut [] });

    let mut builder = Builder { rng, block, bits: 0, fields: Vec::new() };
    let code = builder.field(&format!("u{width}"), width, 1);
    let mut level = if is_table { format!("T[{code}]") } else { format!("{code} - {}", count / 2) };
    if width > 2 && builder.rng.u8(..3) == 0 {
        let group = builder.group();
        level =
            format!("{level} - {}", builder.field(&format!("i{}", width - 1), width - 1, group));
    }
    let mut value = format!("{} * ({level})", builder.factor());
    if builder.rng.u8(..3) == 0 {
        value = format!("{value} {} {}", builder.rng.choice(['+', '-']).unwrap(), builder.factor());
    }
    let source = format!(
        "#[scheme(block = {block}, value = {value})] #[unpack({})]
             #[table(T: [f32; {count}] = {levels:?})] #[repr(C)] struct S {{ raw: [u8; {}] }}",
        builder.fields.join(", "),
        builder.bits.div_ceil(8)
    );
    (source, levels)
}
