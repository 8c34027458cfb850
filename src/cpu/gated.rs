//! A gate and an up projection, whose outputs are multiplied.

use crate::sys::error::ensure;
use crate::sys::memory;
use crate::values::epilogue::runtime::{Lanes, Segment};
use crate::values::rows::Geometry;
use crate::{Context, Element, Epilogue, Packed, Result, Rows, RowsMut};

impl Context {
    /// `y = f(x * gate^T) * g(x * up^T)`, where `f` and `g` are the epilogues beside the two
    /// matrices. The gate's outputs wait in this context, as `f32`, while the second product runs.
    ///
    /// ```
    /// use nibblesmith::{Context, Epilogue, Kernel, Scheme, formats::Q8_0};
    ///
    /// #[derive(Kernel)]
    /// #[kernel(weights = Q8_0)]
    /// struct Linear;
    ///
    /// #[derive(Epilogue)]
    /// #[epilogue(silu(acc))]
    /// struct Silu;
    ///
    /// let gate = Linear::pack(&Q8_0::quantize(&[1.0; 32], [1, 32])?, [1, 32])?;
    /// let up = Linear::pack(&Q8_0::quantize(&[-0.5; 32], [1, 32])?, [1, 32])?;
    /// let mut y = [0.0];
    /// Context::new().matmul_gated(&[1.0; 32], (&gate, Silu), (&up, ()), &mut y)?;
    /// assert_eq!(y.map(f32::round), [32.0 * -16.0]);
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the matrices differ in shape, if an epilogue reads `y`, and as [`matmul`](Self::matmul).
    /// `y` is then untouched.
    pub fn matmul_gated<'a, X: Element, Y: Element>(
        &mut self,
        x: impl Into<Rows<'a, X>>,
        (gate, f): (&Packed, impl Epilogue),
        (up, g): (&Packed, impl Epilogue),
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        let (x, y, shape @ [n, _]) = (x.into(), y.into(), gate.shape());
        check_sides((&shape, &f), (&up.shape(), &g))?;
        let m = Geometry::new(&x, &y, shape)?.m;
        self.with_gates(m * n, |context, gates| {
            context.matmul_with(gate, x, f, RowsMut::strided(gates, m, n))?;
            context.matmul_with(up, x, Gated { gates, up: g }, y)
        })
    }

    /// [`matmul_experts_with`](Self::matmul_experts_with) and [`matmul_gated`](Self::matmul_gated)
    /// in one: each choice takes the same expert of `gate` and of `up`.
    pub fn matmul_experts_gated<'a, X: Element, Y: Element>(
        &mut self,
        choices: &[u32],
        x: impl Into<Rows<'a, X>>,
        (gate, f): (&[Packed], impl Epilogue),
        (up, g): (&[Packed], impl Epilogue),
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        let [shape @ [_, n, _], up_shape] = [gate, up].map(|experts| {
            let [n, k] = experts.first().map_or([0, 0], Packed::shape);
            [experts.len(), n, k]
        });
        check_sides((&shape, &f), (&up_shape, &g))?;
        ensure!(!gate.is_empty(), "there are no experts");
        let (x, y, m) = (x.into(), y.into(), choices.len());
        y.stride([m, n])?;
        self.with_gates(m * n, |context, gates| {
            context.matmul_experts_with(gate, choices, x, f, &mut *gates)?;
            context.matmul_experts_with(up, choices, x, Gated { gates, up: g }, y)
        })
    }

    fn with_gates(
        &mut self,
        len: usize,
        call: impl FnOnce(&mut Self, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let longest = len.max(self.gates.len());
        memory::resize(&mut self.gates, longest, 0.0, "the outputs of a gate")?;
        let mut gates = std::mem::take(&mut self.gates);
        let result = call(self, &mut gates[..len]);
        self.gates = gates;
        result
    }
}

/// Checks the shape and the epilogue of the gate, and of the up projection.
fn check_sides(
    (gate, f): (&[usize], &dyn Epilogue),
    (up, g): (&[usize], &dyn Epilogue),
) -> Result<()> {
    ensure!(gate == up, "the gate has the shape {gate:?}, but the up projection has {up:?}");
    ensure!(
        !f.reads_output() && !g.reads_output(),
        "the epilogues of a gated product cannot read `y[m][n]`"
    );
    Ok(())
}

/// The epilogue `up`, times the gate's output in the same place.
struct Gated<'a, E> {
    gates: &'a [f32],
    up: E,
}

impl<E: Epilogue> Epilogue for Gated<'_, E> {
    fn check(&self, m: usize, n: usize) -> Result<()> {
        self.up.check(m, n)
    }

    #[inline(always)]
    fn reads_output(&self) -> bool {
        false
    }

    #[inline(always)]
    fn apply(&self, segment: Segment, acc: Lanes, y: Lanes) -> Lanes {
        let mut values = self.up.apply(segment, acc, y);
        let gates = Segment { plane: 1, ..segment }.per_element(self.gates);
        values.iter_mut().zip(gates).for_each(|(value, gate)| *value *= gate);
        values
    }
}
