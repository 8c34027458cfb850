//! The comparison as a page.

use std::fmt::Write;

use nibblesmith::internal::device;
use nibblesmith_dsl::cpu::variant::Isa;

use crate::{K, LAYERS, Result, Row, SAMPLED, TIMED, TIMED_WITH_CODEBOOKS};

pub fn page(tables: &[Vec<Row>; 2], rounds: usize, isa: Isa, threads: usize) -> Result<String> {
    let mut page = format!(
        "# The quantizer against ggml's\n\n\
         Written by `MODEL=model.safetensors cargo bench --bench quantize` on {} ({}), with {isa}.\n\n\
         The weights are the seven matrices in each of layers {LAYERS:?} of SmolLM2-135M-Instruct, cut into rows\n\
         of {K}. *Error* is our RMSE divided by that of ggml 1.0.0, as the geometric mean over the matrices and\n\
         for the worst of them. ggml decodes all our bytes to our values, except Q8_1 and F32, for which it has no decoder.\n\
         Codebook formats get the first {SAMPLED} weights of each matrix, and are timed on {TIMED_WITH_CODEBOOKS}.\n\n\
         Times are nanoseconds a weight, for {TIMED} weights and with the output's allocation, as the median of\n\
         {rounds} alternating rounds. *Speed* is the median of the rounds' ratios. ggml is configured for this processor,\n\
         but its build compiles the quantizers for any x86-64. As in `llama-quantize`, its threads start with each call.\n",
        device().name,
        device().microarchitecture
    );
    page += "\n## Without importance\n\n\
             ggml needs one for IQ1_S, IQ2_XXS and IQ2_XS, so there both sides get an importance of all ones.\n\n";
    table(&mut page, tables[0].iter(), threads)?;
    page += "\n## With importance\n\n\
             Each column's importance is drawn log-uniformly from 1 to 100, and multiplies its squared errors.\n\n";
    table(&mut page, tables[1].iter().filter(|row| row.ggml_weighs), threads)?;
    page += "\nggml ignores the importance for the other formats, so there it does less work than we do.\n\n";
    table(&mut page, tables[1].iter().filter(|row| !row.ggml_weighs), threads)?;
    Ok(page)
}

pub fn page_of_ik(
    tables: &[Vec<Row>; 2],
    rounds: usize,
    isa: Isa,
    threads: usize,
) -> Result<String> {
    let mut page = format!(
        "# The quantizer against ik_llama.cpp's\n\n\
         Written by `PEER=ik NIBBLESMITH_PYTHON=python3 MODEL=model.safetensors cargo bench --bench quantize` on\n\
         {} ({}), with {isa}.\n\n\
         The method is that of [the comparison with ggml](quantize.md), on the first {SAMPLED} weights of each matrix.\n\
         Times are for {TIMED_WITH_CODEBOOKS} weights, as the median of {rounds} alternating rounds. The peer is the AVX2 build in\n\
         ik-llama-cpp-python 0.1.5. It decodes all our bytes to our values, except in the types whose kernels\n\
         and dequantizer disagree. Both sides' bytes are judged by the kernels' values.\n\n\
         Its quantizers count a large weight's error for more than a small one's, and ours count them alike. So a\n\
         lower RMSE here need not be a better model.\n",
        device().name,
        device().microarchitecture
    );
    for (title, rows) in ["Without", "With"].into_iter().zip(tables) {
        write!(page, "\n## {title} importance\n\n")?;
        table(&mut page, rows.iter(), threads)?;
    }
    Ok(page.replace("ggml, ns", "theirs, ns"))
}

fn table<'a>(page: &mut String, rows: impl Iterator<Item = &'a Row>, threads: usize) -> Result<()> {
    writeln!(
        page,
        "| format | error | worst | ggml, ns | ours, ns | speed | speed on {threads} threads |\n|---|--:|--:|--:|--:|--:|--:|"
    )?;
    for Row { format, errors, times: [alone, together], .. } in rows {
        let mean = (errors.iter().map(|ratio| ratio.ln()).sum::<f64>() / errors.len() as f64).exp();
        let worst = errors.iter().copied().fold(0.0, f64::max);
        let [theirs, ours] = [0, 1].map(|side| median(alone.iter().map(|round| round[side])));
        let [one, all] = [alone, together]
            .map(|rounds| median(rounds.iter().map(|[theirs, ours]| theirs / ours)));
        writeln!(
            page,
            "| {format} | {mean:.3} | {worst:.3} | {theirs:.2} | {ours:.2} | {one:.2}x | {all:.2}x |"
        )?;
    }
    Ok(())
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}
