//! A matrix's transform: on each row of activations as it is prepared, and on sums before they are finished.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::transform::{Side, Transform};

use super::Sums;
use crate::sys::plain::bytes;
use crate::sys::vectors::Vectors;
use crate::values::hadamard::hadamard;

/// Writes `H(u * x)` to `out`, which is as long as `x`.
pub(super) fn input(isa: Isa, transform: &Transform, x: &[f32], out: &mut [f32]) {
    Vectors::of(isa).run(
        #[inline(always)]
        || match (&transform.order, &transform.input.vector) {
            (None, None) => out.copy_from_slice(x),
            (None, Some(u)) => {
                out.iter_mut().zip(x).zip(&u[..]).for_each(|((out, x), u)| *out = x * u);
            }
            (Some(order), _) => {
                for (at, (out, &column)) in out.iter_mut().zip(&order[..]).enumerate() {
                    *out = x[column as usize] * transform.input.factor(at);
                }
            }
        },
    );
    hadamard(Vectors::of(isa), &transform.input, out);
}

/// Turns `sums`, whose columns are whole blocks, into `v * H(sums)`.
pub(super) fn output(isa: Isa, side: &Side, sums: &mut Sums) {
    // The stride is whole blocks too, so what lies between the rows is mixed only with itself.
    let values = &mut sums.values[..sums.rows.len() * sums.stride];
    hadamard(Vectors::of(isa), side, values);
    let Some(v) = side.vector.as_ref().map(|v| &v[sums.columns.clone()]) else { return };
    Vectors::of(isa).run(
        #[inline(always)]
        || {
            for row in values.chunks_mut(sums.stride) {
                row.iter_mut().zip(v).for_each(|(sum, v)| *sum *= v);
            }
        },
    );
}

/// Whether the two do the same to any input. Bytes compare faster than floats.
pub(super) fn has_same_input(a: &Transform, b: &Transform) -> bool {
    let [a_vector, b_vector] = [a, b].map(|it| it.input.vector.as_deref().map(bytes));
    a.input.block == b.input.block && a.order == b.order && a_vector == b_vector
}
