//! Mutated declarations and lock files are refused or understood, and never cause a panic.
//! `NIBBLESMITH_TEST_SEEDS=0..1000000` tries more. `gguf.rs` does the same to model files.

use std::panic::{UnwindSafe, catch_unwind};

use fastrand::Rng;
use nibblesmith::internal::tensor::{self, Declaration, Held, Member, Type, Value};
use nibblesmith::internal::{Quantizer, choose};
use nibblesmith_check::seeds;
use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::front::block::Scheme;
use nibblesmith_dsl::front::epilogue::Epilogue;
use nibblesmith_dsl::front::kernel::Kernel;
use nibblesmith_dsl::front::tensor::{is_tensor_scheme, parse_tensors};
use nibblesmith_dsl::gpu;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Numerics};
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::wire::Wire;
use nibblesmith_dsl::lock::Lock;
use syn::DeriveInput;

const NUMBERS: &str = "0 1 2 3 4 5 7 8 12 16 17 31 32 33 63 64 127 128 255 256 4096 65536 0.0 0.5 1e38 \
    1e-45 4294967296 9223372036854775807 18446744073709551615 170141183460469231731687303715884105727";
const TYPES: &str =
    "u1 u2 u3 u4 u8 u12 u16 u32 u64 i2 i4 i8 i16 i64 f16 bf16 f32 e2m1 e4m3 e5m2 e8m0";
const OPERATORS: &str = "+ - * / % & | ^ << >> < > == && ||";
const STRAYS: &str = " \t\r\n\0#=,;x_-()[]\"é字\u{feff}\u{a0}";

/// Words, numbers, and single other characters.
fn tokens(text: &str) -> Vec<&str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    let is_twin = |a: &u8, b: &u8| a == b && b"<>=&|".contains(a);
    let runs = text.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b) || is_twin(a, b));
    runs.filter_map(|run| str::from_utf8(run).ok()).collect()
}

/// Mostly puts a token in the place of one of its kind, so that much of the result still parses.
/// Now and then it also damages one character, or cuts the text short.
fn mutated(text: &str, rng: &mut Rng) -> String {
    let original = tokens(text);
    let mut tokens = Vec::from_iter(original.iter().map(|token| token.to_string()));
    let is_in = |list: &str, token: &str| list.split(' ').any(|member| member == token);
    let places = (0..tokens.len()).filter(|at| {
        original[*at].starts_with(char::is_alphanumeric) || is_in(OPERATORS, original[*at])
    });
    let places = Vec::from_iter(places);
    for _ in 0..rng.usize(1..=3) {
        let [at, other] = [(); 2].map(|()| *rng.choice(&places).unwrap());
        let (old, kind) = (original[at], rng.u8(..10));
        let mut one_of =
            |list: &str| rng.choice(Vec::from_iter(list.split(' '))).unwrap().to_owned();
        tokens[at] = match kind {
            0 => String::new(),
            1 => format!("-{old}"),
            2 => format!("({old} {} {})", one_of(OPERATORS), one_of(NUMBERS)),
            3 => format!("{old} {} {}", one_of(OPERATORS), original[other]),
            _ if old.parse::<f64>().is_ok() => one_of(NUMBERS),
            _ if is_in(TYPES, old) => one_of(TYPES),
            _ if is_in(OPERATORS, old) => one_of(OPERATORS),
            _ => original[other].into(),
        };
    }
    let mut text = Vec::from_iter(tokens.concat().chars());
    if rng.u8(..4) == 0 {
        let (at, stray) =
            (rng.usize(..text.len()), rng.choice(Vec::from_iter(STRAYS.chars())).unwrap());
        match rng.u8(..4) {
            0 => text.truncate(at),
            1 => text[at] = stray,
            2 => text.insert(at, stray),
            _ => text.drain(at..=at).for_each(drop),
        }
    }
    String::from_iter(text)
}

/// `check` says whether it accepted a text. Both answers must be common.
fn fuzz(corpus: &[String], count: u64, check: impl Fn(&str) -> bool + UnwindSafe + Copy) {
    assert!(corpus.iter().any(|text| check(text)), "nothing to start from");
    let (mut answers, mut panics) = ([0; 2], String::new());
    for seed in seeds(0..count) {
        let rng = &mut Rng::with_seed(seed);
        let text = mutated(rng.choice(corpus).unwrap(), rng);
        let text = text.as_str();
        match catch_unwind(move || check(text)) {
            Ok(is_accepted) => answers[usize::from(is_accepted)] += 1,
            Err(_) => panics += &format!("seed {seed}:\n{text}\n"),
        }
    }
    assert!(panics.is_empty(), "{panics}");
    let [refused, accepted] = answers;
    assert!(100 * accepted > refused && 100 * refused > accepted, "{answers:?}");
}

/// The structs of `sources` that derive `name`, from the line after the derive.
fn declarations(name: &str, sources: &[&str]) -> Vec<String> {
    let (derive, mut found) = (format!("#[derive({name}"), Vec::new());
    for rest in sources.iter().flat_map(|source| source.split(&derive).skip(1)) {
        let mut text = String::new();
        let lines = rest.lines().skip(1).map(str::trim).filter(|line| !line.starts_with("//"));
        for line in lines.take(60) {
            text = format!("{text}{line}\n");
            if syn::parse_str::<DeriveInput>(&text).is_ok() {
                found.push(text);
                break;
            }
        }
    }
    found
}

fn check_numerics(numerics: &Numerics) {
    let text = numerics.to_string();
    assert_eq!(text.parse::<Numerics>().unwrap().to_string(), text);
    let group = numerics.block;
    for mode in [Mode::F32, Mode::I8 { group }, Mode::I16 { group }, Mode::Quantized] {
        if let Ok(signature) = Signature::new(numerics.clone(), mode) {
            assert!(PanelLayout::new(&signature).bytes > 0);
            gpu::layout::Layout::new(&signature);
        }
    }
}

/// A tensor scheme's formulas are interpreted at run time, so they must be run too.
fn run_tensor_scheme(declaration: &Declaration) {
    let setting = |member: &Member| match member.ty.unwrap_or(Type::Float(FloatFormat::F16)) {
        _ if member.is_optional => Value::Absent,
        ty if !member.shape.is_empty() => Value::Tensor(ty, &[]),
        ty if ty.is_float() => Value::Float(1.0),
        _ => Value::Integer(member.one_of.first().copied().unwrap_or(32)),
    };
    let (settings, shape) = (Vec::from_iter(declaration.members.iter().map(setting)), [16, 64]);
    let weights = Vec::from_iter((0..16 * 64).map(|at| (at as f32).sin()));
    let quantized = tensor::quantize(declaration, &settings, &weights, shape, None);
    for held in [Held::blank(declaration, &settings, shape), quantized].iter().flatten() {
        let values = Vec::from_iter(held.iter().map(Held::value));
        if let Ok(decoded) = tensor::dequantize(declaration, &values, shape) {
            assert_eq!(decoded.len(), weights.len());
        }
    }
}

fn check_scheme(text: &str) -> bool {
    let Ok(input) = syn::parse_str(text) else { return false };
    if is_tensor_scheme(&input) {
        let Ok(declaration) = parse_tensors(&input) else { return false };
        declaration.cases.iter().for_each(|case| check_numerics(&case.numerics));
        run_tensor_scheme(&declaration);
        return true;
    }
    let Ok(scheme) = Scheme::parse(&input) else { return false };
    check_numerics(scheme.numerics());
    let values = Vec::from_iter((0..scheme.block()).map(|at| (at as f32).sin()));
    let quantizer = Quantizer::new("S", &scheme.encoding().to_bytes(), None);
    if let Ok(bytes) = quantizer.and_then(|it| it.quantize(&values, [1, values.len()], None)) {
        assert_eq!(bytes.len(), scheme.header_bytes() + scheme.block_bytes());
    }
    true
}

#[test]
fn block_schemes() {
    let sources = [
        include_str!("../src/scheme/formats/ggml.rs"),
        include_str!("../src/scheme/formats/ggml_codebooks.rs"),
        include_str!("../src/scheme/formats/floats.rs"),
        include_str!("../docs/schemes.md"),
        include_str!("schemes.rs"),
    ];
    fuzz(&declarations("Scheme", &sources), 1000, check_scheme);
}

#[test]
fn tensor_schemes() {
    fuzz(
        &declarations("Scheme", &[include_str!("../src/scheme/formats/checkpoints.rs")]),
        1000,
        check_scheme,
    );
}

fn signature() -> Signature {
    "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32".parse().unwrap()
}

#[test]
fn kernels() {
    let sources = [
        include_str!("../docs/kernels.md"),
        include_str!("../macros/tests/ui/kernel_declarations.rs"),
    ];
    fuzz(&declarations("Kernel", &sources), 3000, |text| {
        let kernel = syn::parse_str(text).and_then(|input| Kernel::parse(&input));
        let Ok(kernel) = kernel else { return false };
        let Ok(signature) = kernel.signature(signature().numerics()) else { return false };
        for isa in Isa::ALL {
            let space = Space::new(&signature, isa, &kernel.tiling);
            assert!(space.allows(space.default_for(7)));
        }
        true
    });
}

#[test]
fn epilogues() {
    let sources = [include_str!("epilogue.rs"), include_str!("../docs/epilogues.md")];
    fuzz(&declarations("Epilogue", &sources), 3000, |text| {
        syn::parse_str(text).and_then(|input| Epilogue::parse(&input)).is_ok()
    });
}

#[test]
fn lock_files() {
    let (device, fingerprint) = (nibblesmith::internal::device(), signature().fingerprint());
    // `~` ends a word, so that each number of a shape or a variant is mutated alone.
    let lines = [
        "version 1".into(),
        format!("device {} {} # note", device.microarchitecture, device.name),
        format!("{fingerprint} 4~x~64~x~128 threads=2 portable_~2~x~16~_~direct~_k~1024 # Linear"),
        format!("{fingerprint} 9~x~64~x~128 threads=1 cuda_~f16~_matvec_m~1~_p~1~_v~8~_t~256~_k~1"),
    ];
    fuzz(&[lines.join("\n")], 5000, |text| {
        let Ok(lock) = text.replace('~', "").parse::<Lock>() else { return false };
        assert_eq!(lock.to_string().parse().as_ref(), Ok(&lock));
        for entry in lock.devices.values().flatten() {
            if let Ok(variant) = entry.variant.parse::<gpu::Variant>() {
                assert_eq!(variant.to_string().parse().ok(), Some(variant));
            }
        }
        let space = Space::new(&signature(), Isa::Portable, &Tiling::default());
        let chosen = choose(&lock, &signature(), &space, Isa::Portable, [4, 64, 128], 2);
        assert!(chosen.is_none_or(|variant| space.allows(variant)));
        true
    });
}
