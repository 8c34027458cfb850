//! candle's side of the comparison. Its threads are fixed when it starts, by `RAYON_NUM_THREADS`.

#[path = "../serve.rs"]
mod serve;

use std::collections::VecDeque;

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{Device, Module, Tensor};
use serve::{Job, Library, Result};

struct Candle<'a> {
    job: &'a Job,
    /// For each shape, the copies in the order of their turns.
    weights: Vec<VecDeque<QMatMul>>,
    /// For each shape.
    x: Vec<Tensor>,
    y: Option<Tensor>,
}

fn main() -> Result<()> {
    let job = Job::from_arguments()?.ok_or("the arguments are in side.rs")?;
    let format = format_named(&job.format).ok_or("candle has no such format")?;
    let copies = |&[n, k]: &[usize; 2]| -> Result<_> {
        let bytes = job.weights(n * k / format.block_size() * format.type_size());
        let rows = Tensor::from_slice(&job.x[..2 * k], (2, k), &Device::Cpu)?;
        let copy = |_| -> Result<_> {
            let tensor = qtensor_from_ggml(format, &bytes, vec![n, k], &Device::Cpu)?;
            let weights = QMatMul::from_qtensor(tensor)?;
            // It repacks weights when it first multiplies several rows by them.
            weights.forward(&rows)?;
            Ok(weights)
        };
        (0..job.copies).map(copy).collect()
    };
    let weights = job.shapes.iter().map(copies).collect::<Result<_>>()?;
    job.serve("0.11.1", &mut Candle { job: &job, weights, x: Vec::new(), y: None })
}

fn format_named(name: &str) -> Option<GgmlDType> {
    use GgmlDType::*;
    let all = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, F16, BF16, F32];
    let plain = |name: &str| name.to_lowercase().replace('_', "");
    all.into_iter().find(|format| plain(&format!("{format:?}")) == plain(name))
}

impl Library for Candle<'_> {
    fn configure(&mut self, m: usize, threads: usize) -> Result<()> {
        if threads != candle_core::utils::get_num_threads() {
            return Err(format!("candle was not started with {threads} threads").into());
        }
        if self.x.first().is_none_or(|x| x.dims()[0] != m) {
            let rows = |&[_, k]: &[usize; 2]| {
                Tensor::from_slice(&self.job.x[..m * k], (m, k), &Device::Cpu)
            };
            self.x = self.job.shapes.iter().map(rows).collect::<candle_core::Result<_>>()?;
        }
        Ok(())
    }

    fn multiply(&mut self, shape: usize) -> Result<()> {
        self.weights[shape].rotate_left(1);
        // Freed first, so that the allocator can hand the same memory out again.
        self.y = None;
        self.y = Some(self.weights[shape][0].forward(&self.x[shape])?);
        Ok(())
    }

    fn outputs(&self) -> Result<Vec<f32>> {
        Ok(self.y.as_ref().ok_or("no product yet")?.flatten_all()?.to_vec1()?)
    }
}
