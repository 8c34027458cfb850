//! One set of activations times several matrices.

use super::driver::{BatchItem, Output, Sizes, Sums, chunks, run_batch};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::values::rows::Geometry;
use crate::{Context, Element, Epilogue, Error, Packed, Result, Rows, RowsMut};

/// The most products whose state is on the stack, so that their call allocates nothing.
const FEW: usize = 16;

impl Context {
    /// Multiplies `x` by several matrices, such as Q, K and V, each into an output of its own. The
    /// results are those of separate calls, bit for bit.
    ///
    /// The threads get all the work at once, and `x` is quantized once for the matrices of each
    /// format. They may differ in format, mode and `n`. `products` is an array, a `Vec` or any
    /// iterator; a call with more than 16 allocates.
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
    pub fn matmul_each<'w, 'x, 'y, X: Element, Y: Element>(
        &mut self,
        x: impl Into<Rows<'x, X>>,
        products: impl IntoIterator<Item = (&'w Packed, impl Into<RowsMut<'y, Y>>)>,
    ) -> Result<()> {
        self.matmul_each_with(x, products.into_iter().map(|(w, y)| (w, (), y)))
    }

    /// Like [`matmul_each`](Self::matmul_each), with an epilogue for each product, such as its bias.
    pub fn matmul_each_with<'w, 'x, 'y, X: Element, Y: Element>(
        &mut self,
        x: impl Into<Rows<'x, X>>,
        products: impl IntoIterator<Item = (&'w Packed, impl Epilogue, impl Into<RowsMut<'y, Y>>)>,
    ) -> Result<()> {
        let (x, threads, mut storage) = (x.into(), self.threads(), PerProduct::new());
        let products = products.into_iter().map(|(w, epilogue, y)| Ok((w, epilogue, y.into())));
        let products = storage.fill(products)?;
        let [Some((first, _, y)), ..] = &*products else { return Ok(()) };
        let about = |index: usize| move |error: Error| error.about(format_args!("product {index}"));
        let Geometry { m, x_stride, .. } = Geometry::new(&x, y, first.shape()).map_err(about(0))?;
        let k = first.panels.k;
        let source = x.source(x_stride, k)?;

        let (mut storage, products) =
            (PerProduct::new(), products.iter_mut().flatten().enumerate());
        let products = storage.fill(products.map(|(index, (w, epilogue, y))| {
            let ([n, own_k], plan) = (w.shape(), w.plan(m, threads));
            let check = || {
                ensure!(own_k == k, "its weights have k = {own_k}, but the first have k = {k}");
                plan.check_mode(source.activations())?;
                y.stride([m, n])
            };
            let stride = check().map_err(about(index))?;
            let output = Output::new(stride, y.reborrow(), &*epilogue, [m, n], plan.isa());
            let output = output.map_err(about(index))?;
            // SAFETY: the driver finishes each sum once.
            Ok((plan, move |sums: Sums| unsafe { output.write(sums) }))
        }))?;
        let products = || products.iter().flatten();
        if m == 0 {
            return Ok(());
        }

        let x = source.activations();
        let mut sizes = Sizes::default();
        for (index, (plan, _)) in products().enumerate() {
            let own = Sizes::new(plan, m, x.room());
            let is_shared = products().take(index).any(|(earlier, _)| earlier.prepares_like(plan));
            sizes = if is_shared { sizes.max(own) } else { sizes.beside(own) };
        }
        let work = products().map(|(plan, _)| plan.work(m, &mut self.recent)).sum();
        let (pool, scratch) = self.pool_and_scratch(sizes.total(threads))?;
        let team = pool.team(work);
        let mut storage = PerProduct::new();
        let items = products()
            .filter_map(|(plan, finish)| BatchItem::new(*plan, m, team.threads(), finish));
        let items = storage.fill(items.map(Ok))?;
        let most_rows = items.iter().flatten().map(BatchItem::most_rows).min().unwrap_or(m);
        for pass in chunks(0..m, most_rows) {
            items.iter_mut().flatten().for_each(|item| item.take(pass.clone(), pass.start));
            run_batch((team, scratch), sizes, x, items);
        }
        Ok(())
    }
}

/// Room for a value for each product: on the stack, unless there are more than [`FEW`].
struct PerProduct<T> {
    stack: [Option<T>; FEW],
    heap: Vec<Option<T>>,
}

impl<T> PerProduct<T> {
    fn new() -> Self {
        Self { stack: [const { None }; FEW], heap: Vec::new() }
    }

    /// Takes all `values`, or stops at the first error. No entry that it returns is `None`.
    fn fill(&mut self, mut values: impl Iterator<Item = Result<T>>) -> Result<&mut [Option<T>]> {
        for count in 0..FEW {
            let Some(value) = values.next() else { return Ok(&mut self.stack[..count]) };
            self.stack[count] = Some(value?);
        }
        let Some(next) = values.next() else { return Ok(&mut self.stack) };
        let all =
            self.stack.iter_mut().filter_map(Option::take).map(Ok).chain([next]).chain(values);
        self.heap = memory::try_collect(all.map(|value| value.map(Some)), "the products")?;
        Ok(&mut self.heap)
    }
}
