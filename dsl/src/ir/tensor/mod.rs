//! Tensor schemes, as data. The derive writes a [`Declaration`] down, and the runtime evaluates
//! its formulas when it packs a matrix.
//!
//! | stage | module |
//! |---|---|
//! | fill in the values of one [`Case`] | `specialize` |
//! | find the bits that each field is made of | `pieces` |
//! | sort `value` into scale, level, zero and offset | `form` |
//! | find the tile and the hash of a trellis | `trellis` |

mod form;
mod pieces;
mod specialize;
mod trellis;

use super::formula::{self, Kind, Table, Variable, families, refuse};
use super::numerics::{Factor, Float, FloatFormat, Map, Numerics, Small};
use super::types::Type;
pub use form::Form;
pub use pieces::{Piece, Read};

/// The block of a scheme that names none, and the activation group of every tensor scheme.
pub const BLOCK: usize = 32;

/// The block that stands for weights that are packed decoded.
pub const DECODED: usize = 1;

/// Each case is a kernel to compile.
const MAX_CASES: usize = 64;

/// A struct of borrowed tensors, and its formulas.
#[derive(Clone, Debug)]
pub struct Declaration {
    /// The struct's name.
    pub name: String,
    /// Its fields, in order.
    pub members: Vec<Member>,
    /// The entries of each `#[table]`.
    pub tables: Vec<Table>,
    /// The fields of `#[unpack]`.
    pub unpacked: Vec<Unpacked>,
    /// The formula of `g`.
    pub group: Expr,
    /// The formula of a weight.
    pub value: Expr,
    /// The block lengths to choose from. With none, it follows from `g`.
    pub blocks: Vec<usize>,
    /// The source text of each [`Origin`].
    pub texts: Vec<String>,
    /// Its `#[checkpoint]`.
    pub checkpoint: Option<Checkpoint>,
    /// What [`lower`](Self::lower) found.
    pub cases: Vec<Case>,
}

/// How a scheme finds its fields in a model's files.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    /// It claims layers only in models whose config has this `quant_method`.
    pub quant_method: Option<String>,
    /// The fields that do not go by their own names, each with its tensor, its setting or its value.
    pub sources: Vec<(String, String)>,
    /// The settings and the tensors of a layer that leave its weights as they are.
    pub ignored: Vec<String>,
    /// The tensors with the vectors of a layer's transform: the input's, and the output's.
    pub vectors: [Option<String>; 2],
    /// The Hadamard blocks of that transform, in the same order.
    pub hadamard: [Option<usize>; 2],
}

impl Checkpoint {
    /// The tensor, the setting or the value of `member`.
    pub fn source<'a>(&'a self, member: &'a Member) -> &'a str {
        self.sources.iter().find(|source| source.0 == member.name).map_or(&member.name, |it| &it.1)
    }
}

/// A field of the struct.
#[derive(Clone, Debug)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its type, or that of its elements. `None` is `Floats`.
    pub ty: Option<Type>,
    /// A tensor's dimensions, from the outermost in. A scalar has none.
    pub shape: Vec<Dimension>,
    /// Whether it is an `Option` of a tensor.
    pub is_optional: bool,
    /// The values that an integer may have. With none, it may have any.
    pub one_of: Vec<i64>,
}

impl Member {
    /// Whether its shape depends on `G`.
    pub fn has_groups(&self) -> bool {
        self.shape.iter().any(|dimension| dimension.length.uses(&[], Variable::Groups))
    }
}

/// One entry of `#[shape]`.
#[derive(Clone, Debug)]
pub struct Dimension {
    /// Its length.
    pub length: Expr,
    /// Whether it may also be 1, so that every index reads the same.
    pub may_be_one: bool,
}

/// A field that is cut out of tensors.
#[derive(Clone, Debug)]
pub struct Unpacked {
    /// Its type.
    pub ty: Type,
    /// For `u(width)` and `i(width)`, what replaces the width of `ty`.
    pub width: Option<Expr>,
    /// Where its bits are.
    pub formula: Expr,
}

/// One combination of all that decides the numerics.
#[derive(Clone, Debug)]
pub struct Case {
    /// For each member: its value if it has `#[one_of]`, and if it is optional, 1 for `Some`.
    pub settings: Vec<Option<i64>>,
    /// One of the scheme's blocks.
    pub block: usize,
    /// Its formulas.
    pub form: Form,
    /// What its kernels compute.
    pub numerics: Numerics,
}

/// An index into [`Declaration::texts`].
#[derive(Clone, Copy, Debug)]
pub struct Origin(pub usize);

/// A formula of a tensor scheme.
pub type Expr = formula::Expr<Origin>;

type Mistake = formula::Mistake<Origin>;

impl Expr {
    /// Whether `test` holds of a part, or of a part of the position of something that it reads.
    pub fn has(&self, reads: &[Read], test: &impl Fn(Kind) -> bool) -> bool {
        let in_position = |read: &Read| read.position().any(|part| part.has(reads, test));
        let holds = |part: &Self| {
            test(part.kind) || matches!(part.kind, Kind::Read(read) if in_position(&reads[read]))
        };
        self.find(&holds).is_some()
    }

    /// Whether it names `variable`, as [`has`](Self::has) looks for it.
    pub fn uses(&self, reads: &[Read], variable: Variable) -> bool {
        self.has(reads, &|kind| kind == Kind::Variable(variable))
    }

    /// Whether it is the same for every weight of a matrix.
    pub fn is_uniform(&self, reads: &[Read]) -> bool {
        use Variable::{Column, Group, Row};
        !self.has(reads, &|kind| matches!(kind, Kind::Variable(Row | Column | Group)))
    }
}

impl Declaration {
    /// Works out the cases.
    pub fn lower(mut self) -> Result<Self, Mistake> {
        for settings in self.combinations()? {
            let (form, numerics) = Form::new(&self, &settings)
                .map_err(|mistake| families::recognize(&self.value).unwrap_or(mistake))?;
            let blocks = match self.blocks.is_empty() {
                true => vec![form.natural_block()],
                false if form.computed.is_some() => {
                    refuse!(
                        self.value,
                        "the block of a trellis follows from its ring; remove `block`"
                    )
                }
                false => self.blocks.clone(),
            };
            for block in blocks {
                let (settings, form) = (settings.clone(), form.clone());
                let numerics = with_block(numerics.clone(), block);
                self.cases.push(Case { settings, block, form, numerics });
            }
        }
        share_zeros(&mut self.cases);
        Ok(self)
    }

    /// How `expr` is written.
    pub fn text(&self, expr: &Expr) -> &str {
        &self.texts[expr.origin.0]
    }

    /// The name and the value of each setting of `case`, as `#[only]` spells them.
    pub fn labels(&self, case: &Case) -> Vec<(&str, String)> {
        let members = self.members.iter().zip(&case.settings);
        let labels = members.filter_map(|(member, setting)| {
            let value = match (member.is_optional, (*setting)?) {
                (true, 0) => "None".to_owned(),
                (true, _) => "Some".to_owned(),
                (false, value) => value.to_string(),
            };
            Some((member.name.as_str(), value))
        });
        labels.chain((self.blocks.len() > 1).then(|| ("block", case.block.to_string()))).collect()
    }

    fn combinations(&self) -> Result<Vec<Vec<Option<i64>>>, Mistake> {
        let mut all = vec![Vec::new()];
        for member in &self.members {
            let values = match &member.one_of[..] {
                _ if member.is_optional => vec![Some(0), Some(1)],
                [] => vec![None],
                listed => listed.iter().copied().map(Some).collect(),
            };
            let extend =
                |start: Vec<_>| values.iter().map(move |&last| [&start, &[last][..]].concat());
            all = all.into_iter().flat_map(extend).collect();
            if all.len() * self.blocks.len().max(1) > MAX_CASES {
                refuse!(
                    self.value,
                    "`#[one_of]`, `Option` and `block` make more than {MAX_CASES} cases, and each \
                     is a kernel; list fewer, or declare several schemes"
                );
            }
        }
        Ok(all)
    }
}

fn with_block(mut numerics: Numerics, block: usize) -> Numerics {
    if block == DECODED {
        let scale = Factor { float: Float { group: BLOCK, format: FloatFormat::F32 }, small: None };
        return Numerics::new(BLOCK, 32, Map::Plain(FloatFormat::F32), scale);
    }
    numerics.block = block;
    let offset = numerics.offset.as_mut().map(|offset| &mut offset.float);
    for float in [Some(&mut numerics.scale.float), numerics.float_zero.as_mut(), offset] {
        float.into_iter().for_each(|float| float.group = block);
    }
    numerics.zero = numerics.zero.map(|zero| Small { group: block, ..zero });
    numerics
}

/// Gives cases that differ only in the range of their zero the same numerics, and so one kernel.
fn share_zeros(cases: &mut [Case]) {
    let rest = |case: &Case| Numerics { zero: None, ..case.numerics.clone() }.to_string();
    let rests: Vec<String> = cases.iter().map(rest).collect();
    let zeros: Vec<_> = cases.iter().map(|case| case.numerics.zero).collect();
    for (case, rest) in cases.iter_mut().zip(&rests) {
        let Some(own) = case.numerics.zero else { continue };
        let twins =
            zeros.iter().zip(&rests).filter_map(|(zero, other)| zero.filter(|_| other == rest));
        let union =
            twins.fold(own, |a, b| Small { min: a.min.min(b.min), max: a.max.max(b.max), ..a });
        if union.fits_byte() {
            case.numerics.zero = Some(union);
        }
    }
}
