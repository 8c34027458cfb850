//! FXC, wgpu's usual compiler for Direct3D, refuses some stores that WGSL allows. This needs no device.

use std::collections::BTreeSet;

use nibblesmith::affine::{Affine, Burn, Granularity, I4x2};
use nibblesmith::conv::{Conv, Nhwc};
use nibblesmith::gpu::{Dialect, Element, Fused, Matmul, Plan, Scales, Target, Tensor};
use nibblesmith::internal::gpu::{
    Stacker, convolution_of, forced, matmul_of, pack_records, problem,
};
use nibblesmith_dsl::ir::matrix::Matrix;
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::naga::{self, AddressSpace, Expression, TypeInner};

/// Between them, these signatures take every branch of the templates that depends on the weights.
const SIGNATURES: [&str; 7] = [
    "block=256 bits=5 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32 activations=i8/256",
    "block=32 bits=3 map=integers:-31,-18,-10,-3,3,10,18,31 scale=f16/32 activations=i8/96",
    "block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats activations=i8/32",
    "block=16 bits=4 map=given scale=e4m3/16 gain=given repeats activations=f32",
    "block=32 bits=3 map=linear:0 float_zero=given/32 scale=given/32 repeats activations=f32",
    "block=32 bits=16 map=plain:f16 scale=f32/32 activations=f32",
    "block=32 bits=3 map=integers:1,3,5,7,-1,-3,-5,-7 scale=f16/32*1..31:2/16 gain=0.125 \
     book=4:2:2:0123321010322201 book=8:1:1:0110100110010111 activations=f32",
];

/// The functions that take a pointer, by a variable index, into a vector, a matrix, or an array
/// in a struct of a thread's own, and store through it.
fn refused_functions(source: &str) -> BTreeSet<String> {
    let module = naga::front::wgsl::parse_str(source).unwrap();
    let mut validator = Validator::new(ValidationFlags::empty(), Capabilities::all());
    let info = validator.validate(&module).unwrap();
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate();
    let entries = entries.map(|(index, entry)| (&entry.function, info.get_entry_point(index)));
    let mut refused = BTreeSet::new();
    for (function, info) in functions.chain(entries) {
        for mut pointer in stored_pointers(&function.body) {
            let mut is_indexed = false;
            while let Expression::Access { base, .. } | Expression::AccessIndex { base, .. } =
                function.expressions[pointer]
            {
                let is_variable =
                    matches!(function.expressions[pointer], Expression::Access { .. });
                let outer = info[base].ty.inner_with(&module.types);
                let is_own = matches!(
                    outer.pointer_space(),
                    Some(AddressSpace::Function | AddressSpace::Private)
                );
                let is_refused = match outer.pointer_base_type().unwrap().inner_with(&module.types)
                {
                    TypeInner::Vector { .. } | TypeInner::Matrix { .. } => is_variable,
                    TypeInner::Struct { .. } => is_indexed && is_own,
                    _ => false,
                };
                refused.extend(function.name.clone().filter(|_| is_refused));
                (pointer, is_indexed) = (base, is_indexed || is_variable);
            }
        }
    }
    refused
}

fn stored_pointers(block: &naga::Block) -> Vec<naga::Handle<Expression>> {
    use naga::Statement::{Block, If, Loop, Store, Switch};

    let of_statement = |statement: &naga::Statement| match statement {
        Store { pointer, .. } => vec![*pointer],
        Block(block) => stored_pointers(block),
        If { accept: first, reject: second, .. } | Loop { body: first, continuing: second, .. } => {
            [stored_pointers(first), stored_pointers(second)].concat()
        }
        Switch { cases, .. } => cases.iter().flat_map(|case| stored_pointers(&case.body)).collect(),
        _ => Vec::new(),
    };
    block.iter().flat_map(of_statement).collect()
}

/// Both families of tiles, with and without split-K, dequantizing, an engine's calls, and both kinds of convolution.
fn products(signature: &str, target: &Target, element: Element) -> Vec<Plan> {
    let signature = signature.parse().unwrap();
    let kernel = nibblesmith_check::gpu::kernel(&signature, Default::default());
    let matrix = |shape| Matrix { levels: vec![0.5; 16], ..Matrix::new(shape) };
    let (tensor, none) = (|len| Tensor::new((), element, len), &Fused::none());

    let matmul = matmul_of(kernel.clone(), target, &matrix([64, 4095])).unwrap();
    let mut plans = vec![matmul.plan_dequantize(&tensor(64 * 4095)).unwrap()];
    for m in [1, 16] {
        let matmul = forced(&matmul, problem(&matmul, m, element).default());
        plans.push(matmul.plan(&tensor(m * 4095), none, &tensor(m * 64)).unwrap());
    }
    let (w, x, y) =
        (&matmul_of(kernel.clone(), target, &matrix([1, 32])).unwrap(), &tensor(32), &tensor(1));
    plans.extend(Matmul::plan_each(x, &[(w, none, y); 2]).unwrap());
    plans.extend(Matmul::plan_gated(x, (w, none), (w, none), y).unwrap());
    let mut stacker = Stacker::new(target, 1).unwrap();
    stacker.push_packed(w, &pack_records(w, &|_, _, _, _| ()).unwrap()).unwrap();
    let choices = &Tensor::new((), Element::U32, 2);
    plans.push(stacker.finish().unwrap().0.plan(choices, x, none, &tensor(2)).unwrap());
    for (inputs, groups) in [(4, 1), (1, 4)].into_iter().filter(|_| signature.mode().convolves()) {
        let (conv, weights) = (Conv::new([4, inputs, 1]).groups(groups), matrix([4, inputs]));
        let packed = convolution_of(kernel.clone(), target, &conv, &weights, &|_, _, _, _| ());
        plans.push(packed.unwrap().0.plan(&tensor(4), Nhwc([1, 1, 4]), none, &tensor(4)).unwrap());
    }
    plans
}

fn conversions(target: &Target) -> [Plan; 4] {
    let affine = Affine::<I4x2>::new(Granularity::Group { axis: 1, size: 32 });
    let [values, scales, one] = [64, 2, 1].map(|len| Tensor::new((), Element::F16, len));
    let scales = Scales::new(scales).with_zero_points(Tensor::new((), Element::I8, 2));
    [
        affine.plan_quantize(target, &values, &[1, 64], Some(&scales)),
        affine.plan_dequantize(target, &[1, 64], Some(&scales), &values),
        Burn::Affine.plan_quantize(target, &values, &Scales::new(one)),
        Burn::Affine.plan_dequantize(target, &values),
    ]
    .map(Result::unwrap)
}

#[test]
fn no_shader_has_a_store_that_fxc_refuses() {
    let rich = Target::wgsl().subgroups(Some(Dialect::Wgpu)).packed_dot(true).f16(true);
    let targets = [Target::wgsl(), rich];
    let mut plans = Vec::from(conversions(&targets[0]));
    for (turn, signature) in SIGNATURES.into_iter().enumerate() {
        let element = [Element::F32, Element::F16, Element::Bf16][turn % 3];
        plans.extend(products(signature, &targets[turn % 2], element));
    }
    for plan in plans {
        assert_eq!(refused_functions(plan.source()), BTreeSet::new(), "in {}", plan.name());
    }
}

#[test]
fn the_walk_finds_each_kind_of_refused_store_and_no_other() {
    let source = "
        struct Holder { items: array<f32, 4> }
        fn vector(i: u32) { var v: vec4f; loop { if i > 0 { v[i] += 1.0; } break; } }
        fn matrix(i: u32) { var m: mat2x2f; m[i].x = 1.0; }
        fn column(i: u32) { var m: mat2x2f; m[0][i] = 1.0; }
        fn member(i: u32) { var h: Holder; h.items[i] = 1.0; }
        fn allowed(i: u32) { var a: array<vec4f, 4>; a[i].x = a[0][i]; }";
    assert_eq!(Vec::from_iter(refused_functions(source)), ["column", "matrix", "member", "vector"]);
}
