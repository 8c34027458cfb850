//! Loading a model's matrices and experts onto each device.

use nibblesmith::Kernel;
use nibblesmith::formats::{Fp8Block, Gptq, MxE2m1, Nvfp4};
use nibblesmith::gpu::Element::{F32, U32};
use nibblesmith::model::{Model, Part};
use nibblesmith_check::gpu::{Device, Form, Host};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{cuda, wgsl};

#[derive(Kernel)]
#[kernel(weights = [Nvfp4, Gptq, MxE2m1, Fp8Block], backends = [cuda, wgsl])]
#[only(width = 4, block = 32)]
struct Linear;

const UP: &str = "model.layers.0.mlp.up_proj.weight";

/// Two experts of FP8 with scales of `f32`. Those of the first alone would fit `f16`.
fn unlike_experts(folder: &tempfile::TempDir) -> Model {
    let (codes, scales) = ([0x38; 2 * 16 * 64], [0.5_f32, 0.1].map(f32::to_le_bytes));
    let tensors = [
        ("experts.up_proj", TensorView::new(Dtype::F8_E4M3, vec![2, 16, 64], &codes).unwrap()),
        (
            "experts.up_proj_scale",
            TensorView::new(Dtype::F32, vec![2], scales.as_flattened()).unwrap(),
        ),
    ];
    safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))
        .unwrap();
    Model::open(folder).unwrap()
}

/// `multiply(device, part, name, is_stack, choices, x, y)` loads a matrix or experts, and runs them.
fn check<D: Device>(
    device: &mut D,
    multiply: impl Fn(&mut D, &Part, &str, bool, [&Array<D>; 2], &mut Array<D>),
) {
    let open = |name| {
        Model::open(format!("{}/tests/models/cases/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    for (model, name) in [
        (open("gguf_nvfp4.gguf"), "blk.0.ffn_up.weight"),
        (open("gptq_no_format"), UP),
        (open("gpt_oss"), "model.layers.0.mlp.experts.down_proj"),
        (unlike_experts(&folder), "experts.up_proj"),
    ] {
        let (part, experts) =
            (model.rows(3..14).columns(0..64), model.matrix(name).unwrap().experts());
        let (weights, count) = (part.dequantize(name).unwrap(), experts.unwrap_or(1));
        let x = Vec::from_iter((0..64).map(|at| (at % 5) as f32 - 1.5));
        let choices = Host {
            form: Form::dense(U32, 1, count),
            buffer: (0..count as u32).flat_map(u32::to_le_bytes).collect(),
        };
        let inputs = [choices, Host::new(&x, F32)].map(|host| device.copy(&host).unwrap());
        let mut y = device.copy(&Host::poisoned(Form::dense(F32, count, 11))).unwrap();
        multiply(device, &part, name, experts.is_some(), inputs.each_ref(), &mut y);
        for (row, y) in weights.chunks(64).zip(device.fetch(&y).unwrap().values()) {
            let terms = || row.iter().zip(&x).map(|(w, x)| w * x);
            let (sum, size) = (terms().sum::<f32>(), terms().map(f32::abs).sum::<f32>());
            assert!((y - sum).abs() <= 1e-4 * size, "{name}: {y} is not {sum}");
        }
    }
}

type Array<D> = nibblesmith_check::gpu::Array<<D as Device>::Buffer>;

#[test]
fn a_model_loads_on_cuda() {
    use nibblesmith_check::gpu::cuda::{input, output};

    let Some(mut gpu) = cuda::open() else { return };
    check(&mut gpu, |gpu, part, name, is_stack, [choices, x], y| {
        let context = &mut gpu.context;
        if is_stack {
            let experts = context.load_experts::<Linear>(part, name).unwrap();
            context.matmul_experts(&experts, input(choices), input(x), output(y)).unwrap();
        } else {
            let w = context.load::<Linear>(part, name).unwrap();
            context.matmul(&w, input(x), output(y)).unwrap();
        }
    });
}

#[test]
fn a_model_loads_in_wgsl() {
    use nibblesmith_check::gpu::wgsl::tensor;

    let Some(mut gpu) = wgsl::open() else { return };
    check(&mut gpu, |gpu, part, name, is_stack, [choices, x], y| {
        let (context, pass) = (&mut gpu.context, gpu.commands.pass());
        if is_stack {
            let experts = context.load_experts::<Linear>(part, name).unwrap();
            context.matmul_experts(pass, &experts, tensor(choices), tensor(x), tensor(y)).unwrap();
        } else {
            let w = context.load::<Linear>(part, name).unwrap();
            context.matmul(pass, &w, tensor(x), tensor(y)).unwrap();
        }
    });
}
