//! Loading reads only what it needs, and holds no second copy. The counters are the process's, so
//! this program has one test.
#![cfg(target_os = "linux")]

use std::fs;

use nibblesmith::Kernel;
use nibblesmith::formats::{F32, Gptq, MxE2m1};
use nibblesmith::model::Model;
use safetensors::Dtype::{self, F8_E8M0, I32, U8};
use safetensors::tensor::TensorView;

#[derive(Kernel)]
#[kernel(weights = [F32, Gptq, MxE2m1])]
#[only(width = 4, block = 32)]
#[tiling(m = 1)]
struct Linear;

/// The number after `key` in a file of `/proc/self`.
fn counter(file: &str, key: &str) -> usize {
    let text = fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

/// A model of these tensors, and its size.
fn model(
    folder: &tempfile::TempDir,
    tensors: &[(&'static str, Dtype, [usize; 2])],
) -> (Model, usize) {
    let size = |dtype: Dtype, [rows, columns]: [usize; 2]| rows * columns * dtype.bitsize() / 8;
    let bytes = vec![0x3c; tensors.iter().map(|it| size(it.1, it.2)).sum()];
    let view = |&(name, dtype, shape): &(&'static str, Dtype, [usize; 2])| {
        (name, TensorView::new(dtype, shape.into(), &bytes[..size(dtype, shape)]).unwrap())
    };
    let path = folder.path().join("model.safetensors");
    safetensors::serialize_to_file(tensors.iter().map(view), None, &path).unwrap();
    (Model::open(path).unwrap(), bytes.len())
}

#[test]
fn a_range_is_read_without_the_rest_and_a_matrix_is_resident_once() {
    let folder = tempfile::tempdir().unwrap();
    for tensors in [
        &[("a.weight", Dtype::F32, [128, 512])][..],
        &[
            ("a.qweight", I32, [64, 512]),
            ("a.qzeros", I32, [16, 64]),
            ("a.scales", Dtype::F16, [16, 512]),
        ],
        &[("a.weight", U8, [512, 256]), ("a.weight_scale", F8_E8M0, [512, 16])],
    ] {
        let (model, size) = model(&folder, tensors);
        let [n, k] = model.matrices()[0].shape();
        for part in [model.rows(n / 2..n / 2 + n / 8), model.columns(k / 2..k / 2 + k / 8)] {
            let before = counter("io", "rchar:");
            Linear::load(&part, "a.weight").unwrap();
            let read = counter("io", "rchar:") - before;
            assert!((size / 8..size / 6).contains(&read), "{read} of {size} bytes");
        }
    }

    let (model, size) = model(&folder, &[("a.weight", Dtype::F32, [2560, 4096])]);
    // This sets the peak back to what is resident now.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = counter("status", "VmHWM:");
    let packed = Linear::load(&model, "a.weight").unwrap();
    let growth = (counter("status", "VmHWM:") - before) << 10;
    assert!(packed.size_in_bytes() >= size && growth < size * 3 / 2, "{growth} for {size} bytes");
}
