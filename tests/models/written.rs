//! Models whose right weights lie beside them, in `NAME.expected.safetensors`.

use std::path::{Path, PathBuf};

use nibblesmith::Kernel;
use nibblesmith::model::Model;

use crate::{Linear, assert_reads};

/// Each model of `cases/`, or of the folder that `NIBBLESMITH_MODELS` names, with its right weights.
pub fn cases() -> Vec<(PathBuf, Model)> {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/models/cases");
    let folder = std::env::var_os("NIBBLESMITH_MODELS").map_or_else(own, PathBuf::from);
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    let case = |path: PathBuf| {
        let model = PathBuf::from(path.to_str()?.strip_suffix(".expected.safetensors")?);
        let model = if model.is_dir() { model } else { model.with_extension("gguf") };
        Some((model, Model::open(path).unwrap()))
    };
    let cases = Vec::from_iter(paths.into_iter().filter_map(case));
    assert!(!cases.is_empty(), "{} has no case", folder.display());
    cases
}

#[test]
fn each_writers_layers_have_the_weights_that_it_means() {
    for (path, answers) in cases() {
        println!("{}", path.display());
        let model = Model::open(&path).unwrap();
        assert!(model.skipped().is_empty(), "{:?}", model.skipped());
        for answer in answers.matrices() {
            // The answer to a model of one matrix may have any name.
            let matrix = model.matrix(answer.name()).unwrap_or(&model.matrices()[0]);
            let [rows, k] = answer.shape();
            let shape = [rows / matrix.experts().unwrap_or(1), k];
            assert!(Linear::supports(matrix));
            assert_reads(&model, matrix.name(), shape, &answers.dequantize(answer.name()).unwrap());
        }
    }
}
