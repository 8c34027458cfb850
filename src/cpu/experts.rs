//! The chosen experts of a mixture-of-experts layer, in one call.

use super::driver::source::Source;
use super::driver::{Activations, BatchItem, Finish, Output, Sizes, Strided, Sums, run_batch};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Context, Element, Epilogue, Packed, Result, Rows, RowsMut};
use nibblesmith_dsl::cpu::space::MAX_ROWS;

/// The most experts in one hand-off to the threads. Their items are on the stack.
const BATCH: usize = 32;

/// An expert, and a row of the output that chose it.
pub(crate) type Route = (u32, usize);

impl Context {
    /// Multiplies each row of `x` by the experts that it chose, as ggml's `mul_mat_id` does.
    ///
    /// `y` has a row for each of the `choices`, which are indices into `experts`. The rows of `x`
    /// share them out evenly and in order. So with `u` choices for each of `m` tokens, `x` has `m`
    /// rows for an up projection, and `m * u` for a down projection. Each row of `y` is that of a
    /// plain call, bit for bit.
    ///
    /// ```
    /// use nibblesmith::{Context, Kernel, Scheme, formats::Q8_0};
    ///
    /// #[derive(Kernel)]
    /// #[kernel(weights = Q8_0, activations = i8)]
    /// struct Linear;
    ///
    /// // Four experts of one row, whose weights are all 0, 1, 2 and 3.
    /// let weights: Vec<f32> = (0..4 * 32).map(|at| (at / 32) as f32).collect();
    /// let experts = Linear::pack_experts("q8_0", &Q8_0::quantize(&weights, [4, 32])?, [4, 1, 32])?;
    ///
    /// // Two tokens choose two each.
    /// let (x, mut y) = ([[1.0; 32], [-1.0; 32]].concat(), [0.0; 4]);
    /// Context::new().matmul_experts(&experts, &[3, 1, 1, 2], &x, &mut y)?;
    /// assert_eq!(y.map(f32::round), [96.0, 32.0, -32.0, -64.0]);
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a choice is not an expert, if a chosen expert has another shape than the first of all, or
    /// if the lengths do not fit. `y` is then untouched.
    pub fn matmul_experts<'a, X: Element, Y: Element>(
        &mut self,
        experts: &[Packed],
        choices: &[u32],
        x: impl Into<Rows<'a, X>>,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        self.matmul_experts_with(experts, choices, x, (), y)
    }

    /// Like [`matmul_experts`](Self::matmul_experts), with an epilogue. Its `m` is the row of `y`, so
    /// `acc * weight[m]` applies the router's weights.
    pub fn matmul_experts_with<'a, X: Element, Y: Element>(
        &mut self,
        experts: &[Packed],
        choices: &[u32],
        x: impl Into<Rows<'a, X>>,
        epilogue: impl Epilogue,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        let (x, y, rows) = (x.into(), y.into(), choices.len());
        ensure!(!experts.is_empty(), "there are no experts");
        let [n, k] = experts[0].shape();
        let (m, x_stride) = x.count(k, rows)?;
        ensure!(
            rows.is_multiple_of(m) && (m == 0 || rows > 0),
            "the {m} rows of x cannot share {rows} choices evenly"
        );
        let (source, isa) = (x.source(x_stride, k)?, experts[0].plan(1, 1).isa());
        let output = Output::new(y.stride([rows, n])?, y, &epilogue, [rows, n], isa)?;

        let mut routes = std::mem::take(&mut self.routes);
        routes.clear();
        memory::grow(&mut routes, rows, "the choices of experts")?;
        routes.extend(choices.iter().copied().zip(0..));
        routes.sort_unstable();
        let routed = Routed { x: &source.rows, routes: &routes, choices_each: rows / m.max(1) };
        let finish = |sums: Sums| {
            for (position, values) in sums.rows.zip(sums.values.chunks_mut(sums.stride)) {
                let (row, columns) = (routes[position].1, sums.columns.clone());
                // SAFETY: the driver finishes each sum once, and no two routes have the same row.
                unsafe {
                    output.write(Sums { rows: row..row + 1, columns, stride: sums.stride, values })
                };
            }
        };
        let x = Activations::of(&routed, source.codec);
        let mut result = check_chosen(experts, &routes, x);
        if result.is_ok() && rows > 0 {
            result = self.run_experts(experts, &routes, (x, m == 1), &finish);
        }
        self.routes = routes;
        result
    }

    /// The rows of `x`, and those that `finish` gets, are positions in `routes`.
    fn run_experts(
        &mut self,
        experts: &[Packed],
        routes: &[Route],
        (x, is_one_token): (Activations, bool),
        finish: Finish,
    ) -> Result<()> {
        let threads = self.threads();
        let groups = || routes.chunk_by(|a, b| a.0 == b.0);
        // Enough for any routing of this many rows, so that another one does not allocate.
        let padded = routes.len() + routes.len().min(BATCH) * (MAX_ROWS - 1);
        let plan = experts[routes[0].0 as usize].plan(routes.len(), threads);
        let mut sizes = Sizes::new(&plan, padded, x.room());
        let plan_of = |group: &[Route]| experts[group[0].0 as usize].plan(group.len(), threads);
        for group in groups() {
            sizes = sizes.max(Sizes::new(&plan_of(group), group.len(), x.room()));
        }
        let work = groups().map(|group| plan_of(group).work(group.len(), &mut self.recent)).sum();
        let (pool, scratch) = self.pool_and_scratch(sizes.total(threads))?;
        let team = pool.team(work);
        // Each expert is divided just enough that the threads get equally many parts.
        let (all, together) = (team.threads(), groups().take(BATCH).count());
        let threads_each = (all.min(2)..all).find(|each| each * together % all == 0).unwrap_or(all);

        let mut items = [const { None }; BATCH];
        let (mut first, mut count, mut bytes) = (0, 0, 0);
        for group in groups() {
            let (plan, end) = (plan_of(group), first + group.len());
            while first < end {
                let Some(mut item) = BatchItem::new(plan, group.len(), threads_each, finish) else {
                    return Ok(());
                };
                let len = item.most_rows().min(end - first);
                // Items with the same rows share them prepared.
                item.take(if is_one_token { 0..len } else { first..first + len }, first);
                if count == BATCH || bytes + item.prepared_bytes() > sizes.prepared {
                    run_batch((team, scratch), sizes, x, &mut items[..count]);
                    (count, bytes) = (0, 0);
                }
                (first, bytes) = (first + len, bytes + item.prepared_bytes());
                items[count] = Some(item);
                count += 1;
            }
        }
        run_batch((team, scratch), sizes, x, &mut items[..count]);
        Ok(())
    }
}

/// Only the chosen experts are looked at, since a token may choose a few of hundreds.
fn check_chosen(experts: &[Packed], routes: &[Route], x: Activations) -> Result<()> {
    let (count, first) = (experts.len(), experts[0].shape());
    for group in routes.chunk_by(|a, b| a.0 == b.0) {
        let (index, row) = (group[0].0 as usize, group[0].1);
        ensure!(index < count, "choices[{row}] is {index}, but there are {count} experts");
        let shape = experts[index].shape();
        ensure!(
            shape == first,
            "expert {index} has the shape {shape:?}, but the first has {first:?}"
        );
        experts[index].plan(1, 1).check_mode(x)?;
    }
    Ok(())
}

/// The rows of `x` in the order of `routes`.
struct Routed<'a> {
    x: &'a Strided<'a>,
    routes: &'a [Route],
    choices_each: usize,
}

impl<'x, T> Source<T> for Routed<'x>
where
    Strided<'x>: Source<T>,
{
    fn room(&self) -> usize {
        self.x.room()
    }

    fn row<'a>(&'a self, position: usize, room: &'a mut [T]) -> &'a [T] {
        self.x.row(self.routes[position].1 / self.choices_each, room)
    }
}
