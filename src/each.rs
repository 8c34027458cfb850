//! One set of activations times several matrices.

use std::array::from_fn;

use crate::driver::{Finish, Output, Part, Plan, Sizes, Sums, chunks, run_batch};
use crate::error::ensure;
use crate::rows::Geometry;
use crate::{Context, Element, Epilogue, Error, Packed, Result, Rows, RowsMut};

impl Context {
    /// Multiplies `x` by several matrices, such as Q, K and V, each into an output of its own. The
    /// results are those of separate calls, bit for bit.
    ///
    /// The threads get all the work at once, and `x` is quantized once for the matrices of each
    /// format. They may differ in format, mode and `n`.
    ///
    /// ```
    /// use nibblesmith::formats::{Q4K, Q6K};
    /// use nibblesmith::{Context, Kernel, Scheme};
    ///
    /// #[derive(Kernel)]
    /// #[kernel(weights = [Q4K, Q6K], activations = i8)]
    /// struct Linear;
    ///
    /// let wq = Linear::pack_as("q4_k", &Q4K::quantize(&[0.5; 32 * 256], [32, 256])?, [32, 256])?;
    /// let wv = Linear::pack_as("q6_k", &Q6K::quantize(&[0.25; 8 * 256], [8, 256])?, [8, 256])?;
    /// let (x, mut q, mut v) = (vec![1.0; 3 * 256], vec![0.0; 3 * 32], vec![0.0; 3 * 8]);
    /// Context::new().matmul_each(&x, [(&wq, &mut q), (&wv, &mut v)])?;
    /// assert_eq!([q[0].round(), v[0].round()], [128.0, 64.0]);
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the matrices differ in `k`, and as [`matmul`](Self::matmul) does for any of them. No
    /// output is touched then.
    pub fn matmul_each<'x, 'y, X: Element, Y: Element, const N: usize>(
        &mut self,
        x: impl Into<Rows<'x, X>>,
        products: [(&Packed, impl Into<RowsMut<'y, Y>>); N],
    ) -> Result<()> {
        self.matmul_each_with(x, products.map(|(w, y)| (w, (), y)))
    }

    /// Like [`matmul_each`](Self::matmul_each), with an epilogue for each product, such as its bias.
    pub fn matmul_each_with<'x, 'y, X: Element, Y: Element, const N: usize>(
        &mut self,
        x: impl Into<Rows<'x, X>>,
        products: [(&Packed, impl Epilogue, impl Into<RowsMut<'y, Y>>); N],
    ) -> Result<()> {
        let (x, threads) = (x.into(), self.threads());
        let mut products = products.map(|(w, epilogue, y)| (w, epilogue, y.into()));
        let Some((first, _, y)) = products.first() else { return Ok(()) };
        let about = |index: usize| move |error| Error::new(format!("product {index}: {error}"));
        let Geometry { m, x_stride, .. } = Geometry::new(&x, y, first.shape()).map_err(about(0))?;
        let k = first.panels.k;
        let source = x.source(x_stride, k)?;

        let mut outputs = [const { None }; N];
        for (index, (w, epilogue, y)) in products.iter_mut().enumerate() {
            let ([n, own_k], plan) = (w.shape(), w.plan(m, threads));
            let check = || {
                ensure!(own_k == k, "its weights have k = {own_k}, but the first have k = {k}");
                plan.check_mode(source.activations())?;
                y.stride([m, n])
            };
            let output = Output::new(
                check().map_err(about(index))?,
                y.reborrow(),
                &*epilogue,
                [m, n],
                plan.isa(),
            );
            outputs[index] = Some((plan, output.map_err(about(index))?));
        }
        let outputs = outputs.map(|output| output.expect("the loop fills them all"));
        let finishes = outputs.each_ref().map(|(_, output)| {
            // SAFETY: the driver finishes each sum once.
            move |sums: Sums| unsafe { output.write(sums) }
        });
        let products: [(Plan, Finish); N] = from_fn(|at| (outputs[at].0, &finishes[at] as _));
        if m == 0 {
            return Ok(());
        }

        let x = source.activations();
        let mut sizes = Sizes::default();
        for (index, (plan, _)) in products.iter().enumerate() {
            let own = Sizes::new(plan, m, x.room());
            let is_shared =
                products[..index].iter().any(|(earlier, _)| earlier.prepares_like(plan));
            sizes = if is_shared { sizes.max(own) } else { sizes.beside(own) };
        }
        let mut parts = products.map(|(plan, finish)| Part::new(plan, m, threads, finish));
        let most_rows = parts.iter().flatten().map(Part::most_rows).min().unwrap_or(m);
        for pass in chunks(0..m, most_rows) {
            parts.iter_mut().flatten().for_each(|part| part.take(pass.clone(), pass.start));
            run_batch(self.parts(sizes.total(threads)), sizes, x, &mut parts);
        }
        Ok(())
    }
}
