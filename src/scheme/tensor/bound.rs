//! A declaration together with the values of its fields and the shape of a matrix.

use nibblesmith_dsl::ir::formula::{Kind, Variable};
use nibblesmith_dsl::ir::tensor::{Case, Declaration, Expr, Form, Member};
use nibblesmith_dsl::ir::types::Type;

use super::evaluate::Evaluator;
use super::groups::Groups;
use super::value::{Value, dtype};
use super::window::Window;
use crate::sys::error::ensure;
use crate::{Error, Result};

pub(super) struct Bound<'d, 'a> {
    pub declaration: &'d Declaration,
    /// The cases that the values allow. They differ only in their block.
    pub cases: Vec<&'d Case>,
    pub form: &'d Form,
    /// A tensor has the type that it is read as.
    pub values: Vec<Value<'a>>,
    /// The size of what is read: the matrix, or a window of it.
    pub n: usize,
    pub k: usize,
    /// `[N, K]` of the whole matrix.
    pub whole: [usize; 2],
    /// The row and the column of the whole matrix at which reading starts.
    pub origin: [usize; 2],
    /// `G`, once it is known.
    pub groups: usize,
    /// The dimensions of each member, once they are checked.
    pub shapes: Vec<Vec<usize>>,
}

impl<'d, 'a> Bound<'d, 'a> {
    /// Checks all but the lengths of tensors.
    pub fn new(
        declaration: &'d Declaration,
        values: &[Value<'a>],
        [n, k]: [usize; 2],
    ) -> Result<Self> {
        let (members, given) = (&declaration.members, values.len());
        ensure!(given == members.len(), "it has {} fields, but {given} were given", members.len());
        let checked = members.iter().zip(values).map(|(member, &value)| check(member, value));
        let values = checked.collect::<Result<Vec<_>>>()?;
        let most = isize::MAX as usize / size_of::<f32>();
        ensure!(
            n.max(k) <= i32::MAX as usize && n.checked_mul(k).is_some_and(|all| all <= most),
            TooLarge,
            "a {n} x {k} matrix is too large to address"
        );
        let fits = |(setting, value): (&Option<i64>, &Value)| match *value {
            Value::Integer(value) => setting.is_none_or(|setting| setting == value),
            value => setting.is_none_or(|setting| (setting == 0) == (value == Value::Absent)),
        };
        let cases = declaration.cases.iter();
        let cases: Vec<_> =
            cases.filter(|case| case.settings.iter().zip(&values).all(fits)).collect();
        let (form, shapes) = (&cases[0].form, vec![Vec::new(); members.len()]);
        let (whole, origin) = ([n, k], [0, 0]);
        Ok(Self { declaration, cases, form, values, n, k, whole, origin, groups: 0, shapes })
    }

    /// From here on, only `window` is read. The whole matrix has been checked.
    pub fn narrow(&mut self, window: &Window) {
        ([self.n, self.k], self.origin) =
            (window.shape(), [window.rows.start, window.columns.start]);
    }

    /// Checks the lengths of all tensors, and finds the groups.
    pub fn check(&mut self) -> Result<Groups> {
        // First those that bound the work that the groups take.
        for member in self.tensors(false) {
            self.check_length(member, "")?;
        }
        let (groups, origin) = match self.counting_tensor() {
            Some((member, axis)) => {
                let name = &self.declaration.members[member].name;
                (
                    self.count_groups(member, axis, self.elements(member))?,
                    format!(", going by the length of `{name}`"),
                )
            }
            None => {
                let bytes: usize =
                    (0..self.values.len()).map(|member| self.bytes(member).len()).sum();
                (Groups::count(self, self.n * self.k / 8 <= bytes)?, String::new())
            }
        };
        self.groups = groups;
        for member in self.tensors(true) {
            self.check_length(member, &format!(" with G = {groups}{origin}"))?;
        }
        Groups::new(self)
    }

    /// The tensors that are present, and whose shapes have `G` or have not.
    pub fn tensors(&self, with_groups: bool) -> Vec<usize> {
        let members = self.declaration.members.iter().zip(&self.values).enumerate();
        let wanted = members.filter(|(_, (member, value))| {
            matches!(value, Value::Tensor(..)) && member.has_groups() == with_groups
        });
        wanted.map(|(index, _)| index).collect()
    }

    /// The type of a tensor's elements.
    pub fn element(&self, member: usize) -> Type {
        let Value::Tensor(ty, _) = self.values[member] else {
            unreachable!("only tensors are read")
        };
        ty
    }

    pub fn bytes(&self, member: usize) -> &'a [u8] {
        if let Value::Tensor(_, bytes) = self.values[member] { bytes } else { &[] }
    }

    /// The type of a read's value.
    pub fn type_of(&self, read: usize) -> Type {
        let read = &self.form.reads[read];
        read.ty.unwrap_or_else(|| self.element(read.pieces[0].member))
    }

    /// The dimensions that a tensor may have. The first are those that it is declared with.
    pub fn allowed_shapes(&self, member: usize) -> Result<Vec<Vec<usize>>> {
        let declared = &self.declaration.members[member].shape;
        let lengths = declared.iter().map(|dimension| self.length(&dimension.length));
        let mut shapes = vec![lengths.collect::<Result<Vec<_>>>()?];
        for axis in (0..declared.len()).filter(|&axis| declared[axis].may_be_one) {
            for mut shape in shapes.clone() {
                shape[axis] = 1;
                shapes.push(shape);
            }
        }
        Ok(shapes)
    }

    /// The level of each code of a record, in one of the rows. The matrix is not empty.
    pub fn levels(&self, row: usize) -> Result<Vec<f32>> {
        let (form, patterns) = (self.form, self.code_patterns());
        let columns = vec![0; patterns.len()];
        let evaluator = Evaluator::new(self, row..row + 1, &columns).assuming(form.code, &patterns);
        let levels = evaluator.floats(&form.level)?;
        // Padding may get any code of such tables, and must add nothing to a sum.
        let may_pad = form.has_row_tables || form.choice.is_some();
        if let Some(level) = levels.iter().find(|level| may_pad && !level.is_finite()) {
            let (text, n) = (self.declaration.text(&form.level), self.origin[0] + row);
            return Err(Error::new(format!(
                "the level `{text}` is {level} at n = {n}, for some code"
            )));
        }
        Ok(levels)
    }

    /// What is stored for each code of a record, with the choice of a table above it.
    pub fn code_patterns(&self) -> Vec<i64> {
        (0..1 << self.form.code_bits()).map(|code| (code ^ self.form.flip()).into()).collect()
    }

    /// Whether `g` is looked up in a tensor.
    pub fn lists_groups(&self) -> bool {
        self.form.group.has(&self.form.reads, &|kind| matches!(kind, Kind::Read(_)))
    }

    /// Where groups are listed, a wrong entry must not count as a group. So their number is that
    /// for which the last tensor with a dimension `G` has room.
    pub fn counting_tensor(&self) -> Option<(usize, usize)> {
        let axis = |member: usize| {
            let mut shape = self.declaration.members[member].shape.iter();
            shape.position(|dimension| dimension.length.kind == Kind::Variable(Variable::Groups))
        };
        let mut members = self.tensors(true).into_iter().rev();
        members.find_map(|member| Some((member, axis(member)?))).filter(|_| self.lists_groups())
    }

    /// `given` is the number of the tensor's elements.
    pub fn count_groups(&mut self, member: usize, axis: usize, given: usize) -> Result<usize> {
        self.groups = 1;
        let name = &self.declaration.members[member].name;
        let mut shape = self.allowed_shapes(member)?.swap_remove(0);
        shape.remove(axis);
        let each = shape.into_iter().fold(1, usize::saturating_mul);
        ensure!(
            given.is_multiple_of(each),
            "`{name}` has {given} values, but a {} x {} matrix needs {each} for each group",
            self.n,
            self.k
        );
        Ok(given.checked_div(each).unwrap_or(0))
    }

    fn elements(&self, member: usize) -> usize {
        self.bytes(member).len() / (self.element(member).width() as usize / 8)
    }

    pub fn length(&self, expr: &Expr) -> Result<usize> {
        let (length, text) = (Evaluator::once(self).integer(expr)?, self.declaration.text(expr));
        length.try_into().map_err(|_| Error::new(format!("the length `{text}` is {length}")))
    }

    /// `groups` ends the message of an error.
    pub fn check_length(&mut self, member: usize, groups: &str) -> Result<()> {
        let (declared, given) = (&self.declaration.members[member], self.elements(member));
        let shapes = self.allowed_shapes(member)?;
        let size =
            |shape: &Vec<usize>| shape.iter().fold(1, |all: usize, &one| all.saturating_mul(one));
        if let Some(shape) = shapes.iter().find(|shape| size(shape) == given) {
            self.shapes[member] = shape.clone();
            return Ok(());
        }
        let written =
            declared.shape.iter().map(|dimension| self.declaration.text(&dimension.length));
        let sizes: Vec<_> = shapes.iter().map(|shape| size(shape).to_string()).collect();
        Err(Error::new(format!(
            "`{}` has {given} values, but a {} x {} matrix needs {}: [{}] is {:?}{groups}",
            declared.name,
            self.n,
            self.k,
            sizes.join(" or "),
            written.collect::<Vec<_>>().join(", "),
            shapes[0]
        )))
    }
}

fn check<'a>(member: &Member, value: Value<'a>) -> Result<Value<'a>> {
    let (name, is_scalar) = (&member.name, member.shape.is_empty());
    match (value, member.ty.and_then(Type::range)) {
        (Value::Tensor(ty, bytes), _) if !is_scalar => {
            return Ok(Value::Tensor(check_type(member, ty, bytes)?, bytes));
        }
        (Value::Integer(value), Some((min, max))) if is_scalar => {
            let allowed = &member.one_of;
            ensure!(
                allowed.is_empty() || allowed.contains(&value),
                "`{name}` is {value}, but must be one of {allowed:?}"
            );
            ensure!((min..=max).contains(&value.into()), "`{name}` is {value}, outside its type");
        }
        (Value::Float(_), None) if is_scalar => {}
        (Value::Absent, _) => ensure!(member.is_optional, "`{name}` is missing"),
        _ => return Err(Error::new(format!("`{name}` was given a value of another kind"))),
    }
    Ok(value)
}

/// The type as which `bytes` of the type `given` are read.
pub(super) fn check_type(member: &Member, given: Type, bytes: &[u8]) -> Result<Type> {
    let is_raw = |ty: Type| ty == Type::Unsigned(8);
    let ty = match member.ty {
        None => matches!(given, Type::Float(_)).then_some(given),
        Some(ty) if ty.width() != given.width() => None,
        Some(ty) if is_raw(ty) || is_raw(given) => Some(ty),
        Some(ty) => (ty == given || !ty.is_float() && !given.is_float()).then_some(ty),
    };
    let ty = ty.ok_or_else(|| wrong_type(member, &dtype(given)))?;
    let (name, length, size) = (&member.name, bytes.len(), ty.width() as usize / 8);
    ensure!(
        length.is_multiple_of(size),
        "`{name}` has {length} bytes, but each of its values takes {size}"
    );
    Ok(ty)
}

pub(super) fn wrong_type(member: &Member, given: &str) -> Error {
    let wanted = member.ty.map_or("F16, BF16 or F32".to_owned(), dtype);
    Error::new(format!("`{}` has the type {given}, but must have {wanted}", member.name))
}
