//! Sorts the formula of a weight into `scale * gain * (level - zero) + offset`.

use super::specialize::{Constants, Specializer};
use super::{BLOCK, Declaration, Expr, Mistake, Origin, Read, trellis};
use crate::gcd;
use crate::ir::formula::families::TRANSFORM_ADVICE;
use crate::ir::formula::form::{self, Parts, Product, Term, terms, total};
use crate::ir::formula::{Kind, Op, Variable, refuse};
use crate::ir::numerics::{
    Computed, Decoding, Factor, Float, FloatFormat, Gain, MAX_ROW_TABLE_BITS, Map, Numerics, QUAD,
    Small, Sum,
};
use crate::ir::types::{Number, Type, power_of_two};

/// The formulas of one case. All but `level` are the same throughout a group.
#[derive(Clone, Debug)]
pub struct Form {
    /// What [`Kind::Read`] refers to.
    pub reads: Vec<Read>,
    /// The value of `g`.
    pub group: Expr,
    /// The read that differs from weight to weight.
    pub code: usize,
    /// The read with which a group chooses its table. Records have it above the bits of every code.
    pub choice: Option<usize>,
    /// Whether `level` differs from row to row.
    pub has_row_tables: bool,
    /// A formula of the code, of the choice, and of what is the same for a whole row or matrix.
    pub level: Expr,
    /// Subtracted from the level.
    pub zero: Option<Expr>,
    /// Multiplies that.
    pub scale: Expr,
    /// A factor of the scale that is the same for the whole matrix.
    pub gain: Option<Expr>,
    /// Added last.
    pub offset: Option<Expr>,
    /// How the level is computed, if the code is the window of a trellis.
    pub computed: Option<Computed>,
}

impl Form {
    /// The form of one case, and its numerics for blocks of [`BLOCK`].
    pub(super) fn new(
        declaration: &Declaration,
        settings: &[Option<i64>],
    ) -> Result<(Self, Numerics), Mistake> {
        let mut specializer = Specializer { declaration, settings, reads: Vec::new() };
        let group = specializer.expr(&declaration.group)?;
        let value = specializer.expr(&declaration.value)?;
        let reads = specializer.reads;
        check_group(declaration, &reads, &group, &value)?;
        let code = find_code(declaration, &reads, &value)?;
        // A minus before the whole sum is no scale.
        let value = total(&terms(&value), false).expect("a sum has a term");
        let sorted = form::Form::of(&Case { declaration, reads: &reads, code }, &value)?;
        let (offset, form::Form { mut scale, level, zero, .. }) = (sorted.total_offset(), sorted);
        if scale.factors.is_empty() {
            scale.factors.push((Op::Multiply, Expr::literal(Number::Float(1.0), &value.origin)));
        }
        let scale = scale.into_expr().expect("it has a factor");
        let computed = match &reads[code] {
            Read { ty: Some(ty), pieces, .. } if pieces[0].is_ring => {
                Some(trellis::lower(declaration, &level, (code, *ty, &pieces[0]))?)
            }
            _ => None,
        };
        let mut form = Self {
            reads,
            group,
            code,
            choice: None,
            has_row_tables: false,
            level,
            zero,
            scale,
            gain: None,
            offset,
            computed,
        };
        form.check_level(&form.level.clone())?;
        let numerics = form.numerics(declaration)?;
        Ok((form, numerics))
    }

    /// The type of the code, which has at most 8 bits unless it is the state of a trellis.
    pub fn code_type(&self) -> Type {
        self.reads[self.code].ty.expect("a code is no element of `Floats`")
    }

    /// The width of a record's code: that of the stored one, and of the choice.
    pub fn code_bits(&self) -> u32 {
        let choice = self.choice.and_then(|read| self.reads[read].ty);
        self.code_type().width() + choice.map_or(0, Type::width)
    }

    /// What a record's code differs from the stored one by: signed codes are made to rise.
    pub fn flip(&self) -> u32 {
        if let Type::Signed(width) = self.code_type() { 1 << (width - 1) } else { 0 }
    }

    /// The whole formula again, with its operations in the order of a decoder.
    pub fn weight(&self) -> Expr {
        let float = |expr: &Expr| expr.clone().into_float();
        let with = |left: Expr, op, right: &Option<Expr>| {
            right.iter().cloned().fold(left, |left, right| left.then(op, right))
        };
        let centred = with(float(&self.level), Op::Subtract, &self.zero);
        let scale = with(float(&self.scale), Op::Multiply, &self.gain);
        with(scale.then(Op::Multiply, centred), Op::Add, &self.offset)
    }

    /// The longest block that needs no padding, as far as the declaration tells.
    pub(super) fn natural_block(&self) -> usize {
        if let Some(trellis) = self.computed.as_ref().and_then(Computed::trellis) {
            return trellis.columns().max(BLOCK);
        }
        let divisor = match (self.group.kind, &self.group.operands[..]) {
            (Kind::Binary(Op::Quotient), [_, divisor]) => divisor.as_integer(),
            _ => None,
        };
        let block = divisor.map_or(BLOCK, |length| gcd(length.unsigned_abs() as usize, BLOCK));
        if block < QUAD { BLOCK } else { block }
    }

    /// Also finds the choice, and whether rows have tables.
    fn check_level(&mut self, part: &Expr) -> Result<(), Mistake> {
        let spare_bits = u8::BITS.saturating_sub(self.code_type().width());
        let can_choose = |read: usize| {
            let is_narrow =
                matches!(self.reads[read].ty, Some(Type::Unsigned(width)) if width <= spare_bits);
            is_narrow && self.choice.is_none_or(|choice| choice == read)
        };
        match part.kind {
            Kind::Read(read) if read == self.code => {}
            _ if part.is_uniform(&self.reads) => {}
            Kind::Read(read) if self.has_code(part) => {
                let indices = Vec::from_iter(self.reads[read].position().cloned());
                indices.iter().try_for_each(|index| self.check_level(index))?;
            }
            Kind::Read(read) if can_choose(read) => self.choice = Some(read),
            Kind::Read(_) | Kind::Variable(_) if part.uses(&self.reads, Variable::Group) => {
                refuse!(
                    part,
                    "this changes from group to group, but is no scale, zero or offset; a group can \
                 choose its table with one unsigned field of `#[unpack]`, which with the code has at \
                 most 8 bits"
                )
            }
            Kind::Read(_) | Kind::Variable(_) => self.has_row_tables = true,
            _ => part.operands.iter().try_for_each(|operand| self.check_level(operand))?,
        }
        Ok(())
    }

    fn has_code(&self, expr: &Expr) -> bool {
        expr.has(&self.reads, &|kind| kind == Kind::Read(self.code))
    }

    fn numerics(&mut self, declaration: &Declaration) -> Result<Numerics, Mistake> {
        if let (Kind::Binary(Op::Multiply), [a, b]) = (self.scale.kind, &self.scale.operands[..]) {
            let splits = |stored: &Expr, gain: &Expr| {
                matches!(stored.kind, Kind::Read(_))
                    && !stored.is_uniform(&self.reads)
                    && gain.is_uniform(&self.reads)
            };
            let split = [(a, b), (b, a)].into_iter().find(|(a, b)| splits(a, b));
            if let Some((stored, gain)) = split {
                (self.scale, self.gain) = (stored.clone(), Some(gain.clone()));
            }
        }
        let is_e4m3 = |read: usize| self.reads[read].ty == Some(Type::E4M3);
        let format = match self.scale.kind {
            Kind::Read(read) if is_e4m3(read) => FloatFormat::E4m3,
            _ => FloatFormat::Given,
        };
        let (code_bits, map) = match &mut self.computed {
            Some(computed) => computed_map(computed),
            None => (self.code_bits(), self.map(declaration, format)?),
        };

        let given = Float { group: BLOCK, format: FloatFormat::Given };
        let scale = Factor { float: Float { format, ..given }, small: None };
        let mut numerics = Numerics::new(BLOCK, code_bits, map, scale);
        numerics.decoding = self.computed.clone().map_or(Decoding::Stored, Decoding::Computed);
        numerics.repeats = true;
        numerics.gain = if self.gain.is_some() { Gain::Given } else { Gain::One };
        numerics.offset = self.offset.as_ref().map(|_| Factor { float: given, small: None });
        if let Some(zero) = &self.zero {
            numerics.zero = small(declaration, &self.reads, zero);
            numerics.float_zero = numerics.zero.is_none().then_some(given);
        }
        Ok(numerics)
    }

    /// `expr` with `value` in place of the choice.
    fn with_choice(&self, expr: &Expr, value: u32) -> Expr {
        if self.choice.is_some_and(|choice| expr.kind == Kind::Read(choice)) {
            return Expr::literal(Number::Integer(value.into()), &expr.origin);
        }
        let operands = expr.operands.iter().map(|operand| self.with_choice(operand, value));
        Expr { operands: operands.collect(), ..*expr }
    }

    /// Levels that are integers times a power of two give that factor to the scale.
    fn map(&mut self, declaration: &Declaration, scale: FloatFormat) -> Result<Map, Mistake> {
        let (ty, mut levels) = (self.code_type(), Vec::new());
        if self.has_row_tables {
            let bits = self.code_bits();
            if bits > MAX_ROW_TABLE_BITS {
                refuse!(
                    self.level,
                    "this gives each row a table of its own, which needs codes of at most \
                     {MAX_ROW_TABLE_BITS} bits, not {bits}"
                );
            }
            return Ok(Map::Rows);
        }
        for code in 0..1_u32 << self.code_bits() {
            let value = ty.value(((code % (1 << ty.width())) ^ self.flip()).into());
            let level = self.with_choice(&self.level, code >> ty.width());
            match (Constants { declaration, code: Some((self.code, value)) }).value(&level)? {
                Some(level) => levels.push(level.to_f32()),
                None => return Ok(Map::Given),
            }
        }
        let most = if self.zero.is_some() { 0 } else { 16 };
        let mut scaled =
            (0..=most).map(|power| (power, Map::of_integers(&levels, power_of_two(power))));
        let Some((power, Some(map))) = scaled.find(|(_, map)| map.is_some()) else {
            return Ok(Map::Floats(levels));
        };
        if power != 0 {
            let times = |expr: &Expr, power: i32| {
                let factor = Expr::literal(Number::Float(power_of_two(power) as f32), &expr.origin);
                expr.clone().then(Op::Multiply, factor)
            };
            self.level = times(&self.level, power);
            match &self.gain {
                Some(gain) => self.gain = Some(times(gain, -power)),
                None if scale == FloatFormat::Given => self.scale = times(&self.scale, -power),
                None => {
                    let one = Expr::literal(Number::Integer(1), &self.scale.origin);
                    self.gain = Some(times(&one, -power));
                }
            }
        }
        Ok(map)
    }
}

/// A sum of bytes that fits one becomes a code, which gives it integer kernels.
fn computed_map(computed: &mut Computed) -> (u32, Map) {
    match computed.sum {
        Sum::Bytes(lowest @ -255..=0) if computed.greatest_byte_sum() <= 255 => {
            computed.sum = Sum::Code;
            (8, Map::Linear(lowest))
        }
        _ => (32, Map::Computed),
    }
}

/// What sorting the formula of one case needs to know.
struct Case<'a> {
    declaration: &'a Declaration,
    reads: &'a [Read],
    code: usize,
}

impl Case<'_> {
    /// The factor of `product` that has the code, and the others, grouped as they were written.
    fn without_code(&self, product: &Expr) -> (Expr, Option<Expr>) {
        let one = || Expr::literal(Number::Float(1.0), &product.origin);
        match (product.kind, &product.operands[..]) {
            (Kind::Binary(Op::Multiply), [a, b]) if self.has_code(a) != self.has_code(b) => {
                let (coded, other) = if self.has_code(a) { (a, b) } else { (b, a) };
                let (coded, rest) = self.without_code(coded);
                (coded, Some(rest.map_or(other.clone(), |it| it.then(Op::Multiply, other.clone()))))
            }
            (Kind::Binary(Op::FloatDivide), [a, b]) if self.has_code(a) && !self.has_code(b) => {
                let (coded, rest) = self.without_code(a);
                (coded, Some(rest.unwrap_or_else(one).then(Op::FloatDivide, b.clone())))
            }
            (Kind::Negate, [a]) if self.has_code(a) => {
                let (coded, rest) = self.without_code(a);
                (coded, Some(rest.unwrap_or_else(one).negated_if(true)))
            }
            _ => (product.clone(), None),
        }
    }
}

impl Parts<Origin> for Case<'_> {
    type Error = Mistake;

    fn has_code(&self, expr: &Expr) -> bool {
        expr.has(self.reads, &|kind| kind == Kind::Read(self.code))
    }

    /// Levels may be worked out when a matrix is packed.
    fn is_fixed(&self, expr: &Expr) -> bool {
        expr.is_uniform(self.reads)
    }

    /// The factor with the code, and one for all others: a scale is one float, whose brackets
    /// decide how it rounds and what its gain is.
    fn factors(&self, (is_negated, term): Term<Origin>) -> Product<Origin> {
        let (coded, others) = self.without_code(&term.clone().negated_if(is_negated));
        let factors = others.into_iter().chain([coded]).map(|factor| (Op::Multiply, factor));
        Product { is_negated: false, factors: factors.collect() }
    }

    fn level_and_zero(
        &self,
        sum: &Expr,
        is_scaled: bool,
    ) -> Result<Option<form::Form<Origin>>, Mistake> {
        let (mut levels, shared): (Vec<_>, Vec<_>) =
            terms(sum).into_iter().partition(|(_, term)| self.has_code(term));
        let bare = |levels: &[_]| form::Form::bare(total(levels, false).expect("it has a code"));
        if !is_scaled {
            // In `step * q + bias`, `step` is the scale, which leaves the levels integers.
            let offset = shared.into_iter().map(|term| self.factors(term)).collect();
            return Ok((levels.len() > 1).then(|| form::Form { offset, ..bare(&levels) }));
        }
        let (constants, varying): (Vec<_>, Vec<_>) =
            shared.iter().copied().partition(|(_, term)| term.is_constant());
        // Constants join a zero that stays a byte, so that cases share their kernels.
        let whole = total(&shared, true).filter(|_| !varying.is_empty());
        let zero = whole.filter(|zero| small(self.declaration, self.reads, zero).is_some());
        let zero = zero.or_else(|| {
            levels.extend(constants);
            total(&varying, true)
        });
        Ok(Some(form::Form { zero, ..bare(&levels) }))
    }
}

/// The one read of `value` through which it depends on `k`.
fn find_code(declaration: &Declaration, reads: &[Read], value: &Expr) -> Result<usize, Mistake> {
    fn collect<'a>(reads: &'a [Read], expr: &'a Expr, found: &mut Vec<&'a Expr>) {
        let is_column = |kind| kind == Kind::Variable(Variable::Column);
        match expr.kind {
            Kind::Read(read) => {
                // A read whose position is itself a code looks a level up.
                let mut inner = Vec::new();
                reads[read].position().for_each(|part| collect(reads, part, &mut inner));
                let is_code = inner.iter().any(|part| is_column(part.kind));
                found.extend(if is_code { vec![expr] } else { inner });
            }
            kind if is_column(kind) => found.push(expr),
            _ => expr.operands.iter().for_each(|operand| collect(reads, operand, found)),
        }
    }
    let mut found = Vec::new();
    collect(reads, value, &mut found);
    if let Some(column) = found.iter().find(|part| !matches!(part.kind, Kind::Read(_))) {
        refuse!(column, "`k` can only say where a code lies; use `g` for what a group shares");
    }
    let Some(&code @ &Expr { kind: Kind::Read(index), .. }) = found.first() else {
        refuse!(value, "nothing here depends on `k`, so a weight has no code");
    };
    if let Some(other) = found.iter().find(|other| other.kind != code.kind) {
        let tensor = |part: &Expr| match part.kind {
            Kind::Read(read) => Some(reads[read].pieces[0].member),
            _ => None,
        };
        if let Some(vector) = [code, other].into_iter().find(|it| !it.uses(reads, Variable::Row)) {
            refuse!(vector, "this changes with `k` alone; {TRANSFORM_ADVICE}");
        } else if tensor(code) == tensor(other) {
            refuse!(
                other,
                "this mixes several codes; join the parts of one code in an `#[unpack]` formula; {TRANSFORM_ADVICE}"
            );
        }
        refuse!(
            other,
            "this changes with `k`, as does `{}`, but a weight has one code; index what a group \
             shares by `g`, and join the parts of a code in one `#[unpack]` formula",
            declaration.text(code)
        );
    }
    let is_window = |read: &Read| read.pieces[0].is_ring;
    if let Some((_, other)) = reads.iter().enumerate().find(|it| it.0 != index && is_window(it.1)) {
        refuse!(other, "a `window` is the state of a trellis, and changes with every weight");
    }
    if !is_window(&reads[index]) && reads[index].ty.is_none_or(|ty| ty.width() > u8::BITS) {
        let is_sum = |part: &Expr| matches!(part.kind, Kind::ByteSum | Kind::HalfSum);
        if value.find(&is_sum).is_some() || reads[index].pieces[0].axis.is_some() {
            refuse!(
                code,
                "the code of a weight has more than 8 bits here; if it is the state of a trellis, \
                 read it with `window(ring, end)`, as docs/computed.md shows"
            );
        }
        refuse!(
            code,
            "the code of a weight has more than 8 bits here; cut it out with `#[unpack]`"
        );
    }
    Ok(index)
}

/// The range of an integer that fits a byte.
fn small(declaration: &Declaration, reads: &[Read], expr: &Expr) -> Option<Small> {
    let (min, max) = range(declaration, reads, expr)?;
    let (min, max) = (min.try_into().ok()?, max.try_into().ok()?);
    Some(Small { group: BLOCK, min, max, step: 1 }).filter(Small::fits_byte)
}

fn range(declaration: &Declaration, reads: &[Read], expr: &Expr) -> Option<(i128, i128)> {
    let of = |operand: usize| range(declaration, reads, &expr.operands[operand]);
    let hull = |values: Vec<i128>| Some((*values.iter().min()?, *values.iter().max()?));
    match expr.kind {
        _ if expr.is_float => None,
        Kind::Literal(value) => Some((value.integer(), value.integer())),
        Kind::Read(read) => reads[read].ty?.range(),
        Kind::Scalar(member) => declaration.members[member].ty?.range(),
        Kind::Table(table) => {
            hull(declaration.tables[table].entries.iter().map(|entry| entry.integer()).collect())
        }
        Kind::Negate => of(0).map(|(min, max)| (-max, -min)),
        Kind::Binary(op @ (Op::Add | Op::Subtract | Op::Multiply)) => {
            let ((a, b), (c, d)) = (of(0)?, of(1)?);
            let corner = |(x, y): (i128, i128)| {
                op.on_integers(x.try_into().ok()?, y.try_into().ok()?).map(i128::from)
            };
            hull([(a, c), (a, d), (b, c), (b, d)].into_iter().map(corner).collect::<Option<_>>()?)
        }
        _ => None,
    }
}

/// Groups are found first: before `G` is known, and before a quantizer writes anything.
fn check_group(
    declaration: &Declaration,
    reads: &[Read],
    group: &Expr,
    value: &Expr,
) -> Result<(), Mistake> {
    if group.uses(reads, Variable::Group) || group.uses(reads, Variable::Groups) {
        refuse!(group, "`g` cannot depend on `g` or `G`");
    }
    for (index, member) in declaration.members.iter().enumerate() {
        let is_of_member = |read: &Read| read.pieces.iter().any(|piece| piece.member == index);
        let reads_it = |kind| matches!(kind, Kind::Read(read) if is_of_member(&reads[read]));
        if group.has(reads, &reads_it) && (member.has_groups() || value.has(reads, &reads_it)) {
            refuse!(group, "`g` cannot read a tensor that `value` reads, or whose shape has `G`");
        }
    }
    Ok(())
}

#[cfg(all(test, feature = "parse"))]
mod tests {
    /// Lock files know a kernel by its numerics, so those of a formula may not drift.
    #[test]
    fn formulas_keep_their_numerics() {
        let fields = "struct Pinned<'a> { c: f32, #[shape(N, K)] q: &'a [i8], \
                      #[shape(N)] s: Floats<'a>, #[shape(N)] z: &'a [u8] }";
        for (value, numerics) in [
            ("s[n] * (q[n][k] / c)", "linear:-128 scale=given/32 gain=given"),
            ("s[n] * (q[n][k] / 127.0)", "linear:-128 scale=given/32 gain=given"),
            ("-(q[n][k] - z[n]) * s[n]", "linear:-128 zero=0..255/32 scale=given/32 gain=given"),
            ("s[n] * -(q[n][k] - z[n])", "linear:-128 zero=0..255/32 scale=given/32 gain=given"),
            ("-(q[n][k] - z[n])", "linear:-128 scale=given/32 offset=given/32"),
            ("q[n][k] * c + s[n]", "linear:-128 scale=given/32 offset=given/32"),
            ("s[n] - c * q[n][k]", "linear:-128 scale=given/32 offset=given/32"),
            ("s[n] * (q[n][k] * c + 1)", "given scale=given/32"),
            (
                "c * (s[n] * (q[n][k] - z[n] - 1))",
                "linear:-129 zero=0..255/32 scale=given/32 gain=given",
            ),
        ] {
            let input = syn::parse_str(&format!("#[scheme(value = {value})] {fields}")).unwrap();
            let declaration = crate::front::tensor::parse_tensors(&input).unwrap();
            let text = declaration.cases[0].numerics.to_string();
            assert_eq!(text, format!("block=32 bits=8 map={numerics} repeats"), "{value}");
        }
    }
}
