//! ik_llama.cpp's lead over ggml, beside ours.

use std::fmt::{self, Write};

use super::figures::Figures;
use super::layer::{MODELS, PROMPT};
use super::records::Side;

/// Its speed and ggml's, in GB/s at M = 1 and in GFLOP/s at M = 504.
const SPEEDS: [(&str, [[f64; 2]; 2]); 11] = [
    ("q4_0", [[15.7, 10.8], [310.0, 151.0]]),
    ("q5_0", [[22.4, 14.2], [336.0, 85.0]]),
    ("q8_0", [[28.1, 21.7], [339.0, 113.0]]),
    ("q2_k", [[10.8, 7.1], [285.0, 172.0]]),
    ("q4_k", [[22.7, 19.8], [258.0, 360.0]]),
    ("q6_k", [[22.3, 20.5], [281.0, 291.0]]),
    ("iq4_nl", [[11.0, 10.1], [198.0, 132.0]]),
    ("iq4_xs", [[14.4, 6.9], [296.0, 196.0]]),
    ("iq2_xxs", [[3.2, 1.9], [454.0, 343.0]]),
    ("iq3_s", [[4.0, 3.7], [444.0, 318.0]]),
    ("mxfp4", [[21.9, 15.7], [342.0, 211.0]]),
];

pub fn section(figures: &Figures) -> Result<String, fmt::Error> {
    let mut text = String::from(
        "## Against ik_llama.cpp\n\n\
         Each side's speed over ggml's, for N = K = 4096 on one thread. The figures for ik_llama.cpp (commit\n\
         8337e4cd) are not from this run: they were measured on an AMD Zen 5, with M = 504. So this is only a\n\
         rough guide on any other processor. For prompts it rounds Q2_K, Q6_K, IQ4_XS and the codebook\n\
         formats again, for 1.5 to 2 times the error.\n\n\
         | format | M = 1: ik_llama.cpp | ours | M = 512: ik_llama.cpp | ours |\n|---|--:|--:|--:|--:|\n",
    );
    for (name, speeds) in SPEEDS {
        let cell = |m: usize, [ik, ggml]: [f64; 2]| {
            let ours = figures.of(Side::Ours).find(|series| {
                let case = &series.case;
                (&*case.subject, &*case.model, case.m, case.threads) == (name, MODELS[0].name, m, 1)
            })?;
            let square = ours.case.shapes.iter().position(|shape| shape.n == shape.k)?;
            let ratio = ours.speed_over(figures.find(Side::Ggml, &ours.case)?, Some(square));
            let mark = if ratio < ik / ggml { "**" } else { "" };
            Some(format!("{:.2} | {mark}{ratio:.2}{mark}", ik / ggml))
        };
        if let (Some(one), Some(many)) = (cell(1, speeds[0]), cell(PROMPT, speeds[1])) {
            writeln!(text, "| {name} | {one} | {many} |")?;
        }
    }
    Ok(text)
}
