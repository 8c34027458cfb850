//! Affine quantization: the golden cases, and the seeded ones of `nibblesmith verify`.

use nibblesmith::affine::{Affine, Burn, Convention, Granularity, Precision, Storage, U4x2};
use nibblesmith::gpu::{Backend, Element, Scales, Target, Tensor};
use nibblesmith_check::gpu::affine::{self, Conversion, Layout, burn_parameters};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::{Device, Host};
use safetensors::Dtype;

use crate::case::{self, Case};
use crate::golden_affine::{self as golden, Check, Scalar};
use crate::{browser, cuda, wgsl};

#[test]
fn golden_cases_on_cuda() {
    let Some(gpu) = cuda::open() else { return };
    check_golden(gpu);
}

#[test]
fn seeded_cases_on_cuda() {
    let Some(gpu) = cuda::open() else { return };
    check_seeded(gpu, 13);
}

#[test]
fn golden_cases_in_wgsl() {
    let Some(gpu) = wgsl::open_plain() else { return };
    check_golden(gpu);
}

#[test]
fn seeded_cases_in_wgsl_over_small_bindings() {
    let Some(mut gpu) = wgsl::open_plain() else { return };
    gpu.context.set_target(Target::wgsl().binding_bytes(9 << 10)).unwrap();
    check_seeded(gpu, 26);
}

#[test]
#[ignore = "long"]
fn seeded_cases_in_a_browser() {
    let Some(browser) = browser::open() else { return };
    check_seeded(browser, 13);
}

#[test]
fn large_tensors_stay_within_the_default_limits_of_webgpu() {
    let (shape, len) = ([128_256, 4096], 128_256 * 4096);
    let affine = Affine::<U4x2>::new(Granularity::Group { axis: 1, size: 2 });
    let (values, scales) =
        (Tensor::new((), Element::F32, len), Tensor::new((), Element::F32, len / 2));
    let (target, scales) = (Target::wgsl(), Scales::new(scales));
    for (plan, output_bytes) in [
        (affine.plan_quantize(&target, &values, &shape, Some(&scales)), len / 2),
        (affine.plan_dequantize(&target, &shape, Some(&scales), &values), len * 4),
    ] {
        let mut written = 0;
        for dispatch in plan.unwrap().dispatches {
            assert!(dispatch.grid[0] <= 65535);
            assert!(dispatch.bindings.iter().all(|b| b.bytes <= 128 << 20 && b.offset % 256 == 0));
            assert_eq!(dispatch.bindings[1].offset, written);
            written += dispatch.bindings[1].bytes;
        }
        assert_eq!(written, output_bytes as u64);
    }
    let error = Burn::Affine.plan_dequantize(&target, &Tensor::new((), Element::F16, 1 << 32));
    assert!(error.unwrap_err().to_string().contains("up to 4294967295 elements"));
}

/// `NIBBLESMITH_TEST_SEEDS` names other cases than the first `count`.
fn check_seeded(mut device: impl Device, count: usize) {
    let cases = nibblesmith_check::seeds(0..count as u64);
    cases.for_each(|case| affine::check(&mut device, case as usize).unwrap());
}

fn check_golden(device: impl Device) {
    let mut gpu = Golden(device);
    for path in case::families().remove("affine").unwrap_or_default() {
        println!("{}", path.display());
        let case = Case::read(&path);
        match case.op.as_str() {
            "choose_qparams" => {}
            "decode" => gpu.check_burn(&case),
            _ => golden::for_each_storage(&case, &mut gpu),
        }
    }
}

struct Golden<D>(D);

impl<D: Device> Check for Golden<D> {
    fn check<Q: Storage<Element: Scalar>>(&mut self, case: &Case, bits: usize) {
        let quantizes = case.op == "quantize";
        let real = case.tensor(if quantizes { "x" } else { "y" });
        let granularity = golden::granularities(case, &real.shape).pop().unwrap();
        let convention = golden::convention(case);
        let affine =
            Affine::<Q>::new(granularity).range(golden::range(case)).convention(convention);
        let parameters = ["scale", "zero_point"].iter().filter_map(|name| case.optional(name));
        let parameters = Vec::from_iter(parameters.map(host));
        let codes = golden::pack(&case.tensor("q").bytes, bits);

        let layout = Layout::Affine(&affine, &real.shape);
        let outcome = if quantizes {
            let output = (Element::U8, codes.len());
            Conversion::Quantize(layout).run(&mut self.0, host(real), &parameters, output)
        } else {
            let q = Host::from_bytes(codes.clone(), Element::U8, None);
            let output = (element(real), real.bytes.len());
            Conversion::Dequantize(layout).run(&mut self.0, q, &parameters, output)
        };
        let types = [real.dtype, case.tensor("scale").dtype];
        if self.0.target().backend() == Backend::Wgsl
            && (convention.arithmetic == Precision::F64 || types.contains(&Dtype::F64))
        {
            return assert!(outcome.unwrap_err().to_string().contains("WGSL has no f64"));
        }
        let bytes = outcome.unwrap();
        if quantizes {
            assert_eq!(bytes, codes);
        } else {
            case.expect(
                "y",
                case::Tensor { dtype: real.dtype, shape: real.shape.clone(), bytes }.numbers(),
            );
        }
    }
}

impl<D: Device> Golden<D> {
    fn check_burn(&mut self, case: &Case) {
        let (burn, data, y) = (golden::burn(case), case.tensor("data"), case.tensor("y"));
        let (layout, output) = (|| Layout::<i8>::Burn(burn), (element(y), y.bytes.len()));
        let bytes = Conversion::Dequantize(layout()).run(&mut self.0, host(data), &[], output);
        case.expect("y", f32::all(&bytes.unwrap()));

        let Some(x) = case.optional("x") else { return };
        let parameters = burn_parameters(burn, burn.choose(&f32::all(&x.bytes)).unwrap());
        let output = (Element::U8, data.bytes.len());
        let packed = Conversion::Quantize(layout()).run(&mut self.0, host(x), &parameters, output);
        assert_eq!(packed.unwrap(), data.bytes);
    }
}

fn host(tensor: &case::Tensor) -> Host {
    Host::from_bytes(tensor.bytes.clone(), element(tensor), None)
}

pub fn element(tensor: &case::Tensor) -> Element {
    match tensor.dtype {
        Dtype::F64 => Element::F64,
        Dtype::F32 => Element::F32,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::Bf16,
        Dtype::BOOL | Dtype::U8 => Element::U8,
        Dtype::I8 => Element::I8,
        Dtype::U16 => Element::U16,
        Dtype::I16 => Element::I16,
        Dtype::U32 => Element::U32,
        Dtype::I32 => Element::I32,
        Dtype::U64 => Element::U64,
        Dtype::I64 => Element::I64,
        other => panic!("{other} is no number"),
    }
}

#[test]
fn cuda_takes_typed_views_at_any_element() {
    let Some(Cuda { stream, mut context, .. }) = cuda::open() else { return };
    let affine = Affine::<u8>::new(Granularity::Token);
    let x = stream.clone_htod(&Vec::from_iter((0..13).map(|i| i as f32))).unwrap();
    let (scales, zeros) =
        (stream.clone_htod(&[1.0, 0.5]).unwrap(), stream.clone_htod(&[true, false]).unwrap());
    let scales = Some(Scales::new(&scales).with_zero_points(&zeros));
    let (mut q, mut y) =
        (stream.alloc_zeros::<u8>(14).unwrap(), stream.alloc_zeros::<f32>(13).unwrap());
    context
        .quantize_affine(&affine, &x.slice(1..), &[2, 6], scales, &mut q.slice_mut(1..))
        .unwrap();
    assert_eq!(stream.clone_dtoh(&q).unwrap(), [0, 2, 3, 4, 5, 6, 7, 14, 16, 18, 20, 22, 24, 0]);
    context
        .dequantize_affine(&affine, &q.slice(1..), &[2, 6], scales, &mut y.slice_mut(1..))
        .unwrap();
    assert_eq!(stream.clone_dtoh(&y).unwrap(), stream.clone_dtoh(&x).unwrap());

    let error =
        context.dequantize_affine(&affine, &q.slice(3..), &[2, 6], scales, &mut y.slice_mut(1..));
    assert!(error.unwrap_err().to_string().contains("needs 12 bytes, but its buffer has 11"));
}

#[test]
fn plans_refuse_what_the_cpu_does_and_wrong_types() {
    let (rows, array) =
        (Affine::<U4x2>::new(Granularity::Token), |number, len| Tensor::new((), number, len));
    let (x, scales) = (array(Element::F32, 6), Scales::new(array(Element::F16, 2)));
    let tiny = Affine::per_tensor(1e-40, 0).convention(Convention::TORCH);
    for (affine, x, scales, expected) in [
        (&rows, array(Element::F32, 5), Some(scales), "5 values"),
        (&rows, array(Element::I32, 6), Some(scales), "the values are I32, not floats"),
        (&rows, x, Some(Scales::new(x)), "6 scales"),
        (&rows, x, Some(Scales::new(array(Element::U8, 2))), "the scales are U8"),
        (&rows, x, Some(scales.with_zero_points(array(Element::U8, 1))), "1 zero points"),
        (&rows, x, Some(scales.with_zero_points(array(Element::F32, 2))), "F32, not integers"),
        (&rows, x, None, "2 scales, which must be passed in a device buffer"),
        (&Affine::per_tensor(1.0, 16), x, None, "zero point 0 is 16"),
        (&tiny, x, None, "whose reciprocal"),
    ] {
        let error =
            affine.plan_quantize(&Target::cuda(), &x, &[2, 3], scales.as_ref()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
