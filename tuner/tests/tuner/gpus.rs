//! `--backend cuda` on the emulator, and `--backend wgsl` on whatever adapter there is.

use std::fs;
use std::path::PathBuf;

use nibblesmith::Kernel;
use nibblesmith::formats::Q4_0;
use nibblesmith::gpu::{Element, Fused, Matmul, Target, Tensor};
use nibblesmith_dsl::lock::{FILE_NAME, Lock};
use serde_json::{Value, json};

use crate::emulator;
use crate::sandbox::{Ran, Sandbox};
use crate::user_crate::user_crate;
use nibblesmith_check::skip;

const QUICK: &str = "--weight-mib 0 --budget 50ms";
const SMALL: &str = "--scheme q4_0 --shape 1x32x256";

/// `None` after reporting a skip.
pub fn with_emulator(sandbox: Sandbox) -> Option<Sandbox> {
    Some(sandbox.with_variable("LD_LIBRARY_PATH", emulator::folder().map_err(skip).ok()?))
}

fn emulated() -> Option<Sandbox> {
    with_emulator(Sandbox::without_rustc())
}

/// The first line of `devices` about a back end.
fn first_device(sandbox: &Sandbox, backend: &str) -> Value {
    sandbox
        .run("devices --json")
        .json()
        .into_iter()
        .find(|line| line["backend"] == backend)
        .unwrap()
}

/// `None` after reporting a skip.
fn adapter(sandbox: &Sandbox) -> Option<Value> {
    let adapter = first_device(sandbox, "wgsl");
    adapter["reason"].as_str().map(skip).is_none().then_some(adapter)
}

/// The emulator's machine code is source, so a cached program can be edited.
fn spoil(sandbox: &Sandbox, tile: &str, edit: impl Fn(&str) -> String) {
    let list = |folder: PathBuf| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = list(sandbox.path(".nibblesmith/cache")).flat_map(list);
    let files = Vec::from_iter(files.filter(|path| path.to_string_lossy().contains(tile)));
    assert!(!files.is_empty(), "{tile} is not in the cache");
    for path in files {
        let source = fs::read_to_string(&path).unwrap();
        assert_ne!(edit(&source), source);
        crate::sandbox::plant(&path, &edit(&source));
    }
}

/// An edit that puts `formula` in place of each sum.
fn finishing_with(formula: &str) -> impl Fn(&str) -> String {
    move |source| source.replacen("return acc;", &format!("return {formula};"), 1)
}

#[test]
fn tuning_outlives_broken_candidates_and_marks_its_times_as_software() {
    let Some(sandbox) = emulated() else { return };
    let tune = format!(
        "tune --json --backend cuda {SMALL} {QUICK} --activations f32 --strategy exhaustive"
    );
    let first = sandbox.run(&tune).json().remove(0);
    assert!(first["default_us"].as_f64().unwrap() > 0.0);
    assert_eq!(
        (&first["isa"], &first["threads"], &first["software"]),
        (&json!("cuda-f32"), &json!(1), &json!(true))
    );
    assert!(sandbox.read(FILE_NAME).contains("device software nibblesmith CUDA emulator\n"));
    assert!(sandbox.locked()[0].note.contains("software"));
    assert!(sandbox.read(".nibblesmith/throughput.svg").contains("software"));
    assert_eq!(
        sandbox.sql("SELECT DISTINCT concat_ws(' ', backend, software, isa) FROM timings"),
        ["cuda 1 cuda-f32"]
    );
    assert!(sandbox.sql("SELECT variant FROM failures").is_empty());

    spoil(&sandbox, "matvec_m1_p1_w4", finishing_with("acc * 1.001f"));
    spoil(&sandbox, "matvec_m1_p2_w4", finishing_with("*(float*)8"));
    spoil(&sandbox, "matvec_m1_p1_w8", |_| "not a program".into());
    let ran = sandbox.run(&tune);
    assert!(ran.stderr.contains("matvec_m1_p1_w4 gave a wrong answer"), "{}", ran.stderr);
    let winner = ran.json().remove(0);
    assert!(winner.get("default_us").is_none(), "the default failed");
    assert_eq!(
        sandbox.sql("SELECT substr(variant, 20) || ' ' || kind FROM failures ORDER BY 1"),
        ["p1_w4 wrong", "p1_w8 load", "p2_w4 crash"]
    );
    assert_eq!(winner["variant"], sandbox.locked()[0].variant);
    assert!(!sandbox.sql("SELECT variant FROM failures").contains(&sandbox.locked()[0].variant));
}

/// Hardware is given 20 seconds to answer, and software 120.
#[test]
#[ignore = "long"]
fn tuning_outlives_a_hang_on_a_gpu_that_is_newer_than_nvrtc() {
    let Some(sandbox) = emulated() else { return };
    let sandbox = sandbox.with_variable("NIBBLESMITH_EMULATOR_FAULT", "future_gpu");
    let tune = format!("tune --json --backend cuda {SMALL} {QUICK}");
    assert_eq!(sandbox.run(&tune).json()[0]["software"], false);
    assert!(sandbox.read(FILE_NAME).contains("device sm_120 Future GPU\n"));
    assert_eq!(
        sandbox.sql("SELECT resource FROM ceilings WHERE giga_per_s > 0 ORDER BY 1"),
        ["bf16", "copy", "i8"]
    );

    let default = sandbox.sql("SELECT default_variant FROM cases").remove(0);
    spoil(&sandbox, &default, |source| {
        format!("extern \"C\" int pause();\n{}", finishing_with("pause()")(source))
    });
    let winner = sandbox.run(&tune).json().remove(0);
    let failures = sandbox.sql("SELECT variant || ' ' || kind FROM failures");
    assert_eq!(failures, [format!("{default} hang")]);
    assert_ne!(winner["variant"], default);
    assert_eq!(winner["variant"], sandbox.locked()[0].variant);
}

#[test]
fn why_tells_which_entry_a_gpu_takes() {
    let Some(sandbox) = emulated() else { return };
    sandbox.run(&format!("tune --backend cuda {SMALL} {QUICK}")).succeeds();
    let chosen = "cuda-f32_matvec_m1_p2_w2";
    let lock = sandbox.read(FILE_NAME).replace(&sandbox.locked()[0].variant, chosen);
    sandbox.write(FILE_NAME, &lock);
    let why = |flags: &str, verdict: &str| {
        let line = sandbox
            .run(&format!("why --json --backend cuda --scheme q4_0 {flags}"))
            .json()
            .remove(0);
        assert!(line["entries"][0]["verdict"].as_str().unwrap().contains(verdict), "{line}");
        assert_eq!(line["tuned"], verdict == "chosen");
        assert_eq!(line["variant"] == chosen, verdict == "chosen");
    };
    why("--shape 1x32x256", "chosen");
    why("--shape 1x4096x4096", "too unlike");
    why("--shape 1x32x256 --element bf16", "type of activations");
    sandbox.write(FILE_NAME, lock.replace("device software", "device sm_90"));
    why("--shape 1x32x256", "another microarchitecture");
}

#[test]
fn a_variant_that_is_wrong_only_at_the_timed_shape_is_not_timed() {
    let Some(sandbox) = emulated() else { return };
    let bench = format!("bench --backend cuda {SMALL} {QUICK}");
    assert!(sandbox.run(&bench).succeeds().stdout.contains("(software, not a GPU)"));
    spoil(&sandbox, "matvec", finishing_with("p.n == 32 ? -acc : acc"));
    sandbox.run(&bench).fails(1, "gave a wrong answer: at 1x32x256");
}

#[test]
fn bench_gives_the_share_of_the_copy_bandwidth_for_each_type() {
    let Some(sandbox) = emulated() else { return };
    let lines = sandbox
        .run(&format!(
            "bench --json --backend cuda {SMALL} --element f32 --element bf16 --budget 50ms"
        ))
        .json();
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["isa"])), ["cuda-f32", "cuda-bf16"]);
    for line in lines {
        let number = |key: &str| line[key].as_f64().unwrap();
        let is_near = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-3;
        assert!(
            is_near(number("weight_gb_s"), 32.0 * 8.0 * 18.0 / number("median_us") / 1e3),
            "{line}"
        );
        assert!(
            is_near(number("copy_share"), number("weight_gb_s") / number("copy_gb_s")),
            "{line}"
        );
    }
    let ceilings = sandbox.sql("SELECT isa FROM ceilings WHERE resource = 'copy' ORDER BY 1");
    assert_eq!(ceilings, ["cuda-bf16", "cuda-f32"]);
    let past_the_cache =
        "SELECT DISTINCT format('%d', copies * packed_bytes >= 4 * 256 * 1024) FROM cases";
    assert_eq!(sandbox.sql(past_the_cache), ["1"]);
    assert!(!sandbox.path(FILE_NAME).exists());
}

#[test]
fn verify_needs_no_writable_folder_and_accounts_for_every_format() {
    let Some(sandbox) = emulated() else { return };
    sandbox.write(".nibblesmith", "in the way");
    let lines = sandbox.run("verify --json --backend cuda --checks 6").json();
    let count = |line: &Value, key: &str| line[key].as_u64().unwrap();
    assert_eq!(lines.iter().map(|line| count(line, "passed")).sum::<u64>(), 6);
    assert!(lines.iter().all(|line| count(line, "failed") == 0 && count(line, "skipped") > 0));
    for scheme in ["q1_0", "q5_k", "nvfp4", "odd block"] {
        assert!(lines.iter().filter(|line| line["scheme"] == scheme).count() >= 2, "{scheme}");
    }
    // Of the tensor schemes, only enough are checked to cover every feature.
    for mode in ["i8", "i16", "f32", "quantized"] {
        let is_tensor_scheme = |name: &str| name == "int8" || name.starts_with("grouped:");
        let mut in_mode = lines.iter().filter(|line| line["activations"] == mode);
        assert!(in_mode.any(|line| is_tensor_scheme(line["scheme"].as_str().unwrap())), "{mode}");
    }
}

/// The tuner compares the first call of each variant with the CPU's sums.
#[test]
fn convolutions_of_codes_are_timed_whole_and_emitted() {
    let Some(sandbox) = emulated() else { return };
    for conv in ["2x16x5x4,24x16x3x3,stride=2,padding=1,channels_last", "1x6x4,8x3x2,transposed"] {
        let flags = format!("--backend cuda --json --conv {conv}");
        let ran = sandbox.run(&format!("bench {flags} --weight-mib 0 --budget 10ms"));
        let timed = &ran.json()[0];
        assert!(timed["variant"].as_str().unwrap().starts_with("cuda-u8_imma_"), "{timed}");
        let programs = sandbox.run(&format!("emit {flags}")).json();
        let launch = &programs.last().unwrap()["launches"][0];
        assert_eq!((&launch["conv"], &launch["scratch_bytes"]), (&conv.into(), &0.into()));
    }
    let verify =
        "verify --backend cuda --scheme int8 --activations quantized --element f32 --checks 8";
    sandbox.run(verify).succeeds();
    spoil(&sandbox, "_imma_", |source| source.replace(" - excess;", ";"));
    sandbox.run(verify).fails(1, "int8 quantized: cuda-u8_imma_");
}

#[test]
fn each_kind_of_check_fails_on_a_wrong_kernel() {
    let Some(sandbox) = emulated() else { return };
    let verify = "verify --backend cuda --scheme q4_0 --activations i8 --element f32 --checks 6";
    sandbox.run(verify).succeeds();
    spoil(&sandbox, "_dequantize_", |source| {
        source.replace("#define OUTPUT F32", "#define OUTPUT BF16")
    });
    spoil(&sandbox, "_cuda-f32_", |source| {
        source.replacen("auto acc = sum", "auto acc = 1.05f * sum", 1)
    });
    let ran = sandbox.run(verify);
    for message in [
        "6 of 6 checks failed",
        "dequantizing to f32",
        "with the epilogue Gate",
        "in a chain",
        "at 1x1031x1024",
    ] {
        ran.fails(1, message);
    }
    assert_eq!(sandbox.sql("SELECT kind FROM failures"), ["wrong"; 6]);
}

#[test]
fn what_cuda_lacks_is_named() {
    for (variable, value, command, message) in [
        ("NIBBLESMITH_EMULATOR_FAULT", "no_device", "verify", "CUDA_VISIBLE_DEVICES"),
        ("NIBBLESMITH_EMULATOR_FAULT", "old_device", "tune", "compute capability 7.5"),
        ("NIBBLESMITH_EMULATOR_FAULT", "old_driver", "verify", "nvidia-cuda-nvrtc-cu12"),
        ("NIBBLESMITH_EMULATOR_FAULT", "lost", "bench", "the device was lost"),
        ("NIBBLESMITH_EMULATOR_MIB", "1", "tune", "MiB of device memory"),
        ("NIBBLESMITH_EMULATOR_MIB", "64", "bench --device 1", "there is no CUDA device 1"),
    ] {
        let Some(sandbox) = emulated() else { return };
        let sandbox = sandbox.with_variable(variable, value);
        sandbox.run(&format!("{command} --backend cuda {SMALL}")).fails(1, message);
        assert!(!sandbox.path(FILE_NAME).exists());
        if value.ends_with("_device") {
            assert!(first_device(&sandbox, "cuda")["reason"].as_str().unwrap().contains(message));
        }
    }
}

#[test]
fn without_an_adapter_wgsl_is_an_error() {
    // The tuner is built without this back end of wgpu.
    let sandbox = Sandbox::without_rustc().with_variable("WGPU_BACKEND", "gl");
    sandbox.run("verify --backend wgsl").fails(1, "wgpu found no adapter");
    assert_eq!(first_device(&sandbox, "wgsl")["available"], false);
}

#[test]
fn wgsl_is_verified_and_timed() {
    let sandbox = Sandbox::without_rustc();
    let Some(adapter) = adapter(&sandbox) else { return };
    let verified = sandbox
        .run(
            "verify --json --backend wgsl --scheme q4_0 --activations f32 --element f16 --checks 6",
        )
        .json();
    assert_eq!((&verified[0]["passed"], &verified[0]["failed"]), (&json!(6), &json!(0)));
    let timed =
        sandbox.run(&format!("bench --json --backend wgsl {SMALL} {QUICK}")).json().remove(0);
    assert!(
        timed["median_us"].as_f64().unwrap() > 0.0 && timed["copy_gb_s"].as_f64().unwrap() > 0.0
    );
    assert_eq!((&timed["device"], &timed["software"]), (&adapter["device"], &adapter["software"]));
}

#[test]
fn why_tells_which_entry_wgsl_takes() {
    let sandbox = Sandbox::without_rustc();
    let Some(_) = adapter(&sandbox) else { return };
    let why =
        |flags: &str| sandbox.run(&format!("why --json --backend wgsl {flags}")).json().remove(0);
    assert_eq!(why(SMALL)["tuned"], false);
    let winner =
        sandbox.run(&format!("tune --json --backend wgsl {SMALL} {QUICK}")).json().remove(0);
    let line = why(SMALL);
    assert_eq!((&line["variant"], &line["tuned"]), (&winner["variant"], &json!(true)));
    assert_eq!(line["entries"][0]["verdict"], "chosen");
    let unlike = why("--scheme q4_0 --shape 1x4096x4096");
    assert!(unlike["entries"][0]["verdict"].as_str().unwrap().contains("too unlike"), "{unlike}");
}

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8, backends = [cuda, wgsl])]
struct Linear;

#[test]
fn emit_writes_the_plans_that_a_program_makes() {
    let sandbox = Sandbox::without_rustc();
    for (target, extension) in [(Target::cuda(), "cu"), (Target::wgsl(), "wgsl")] {
        let emit = format!("emit --backend {} --scheme q4_0 --element f16", target.backend());
        let matmul = Matmul::new::<Linear>(&target, [96, 512]).unwrap();
        let [x, y] = [512, 96].map(|width| Tensor::new((), Element::F16, 20 * width));
        let plan = matmul.plan(&x, &Fused::none(), &y).unwrap();
        sandbox.run(&format!("{emit} --shape 20x96x512 --out out")).succeeds();
        assert_eq!(sandbox.read(&format!("out/{}.{extension}", plan.name())), plan.source());

        let text = sandbox.read(&format!("out/{}.jsonl", plan.name()));
        let launch: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(launch["scratch_bytes"], plan.scratch_bytes);
        assert_eq!(launch["dispatches"].as_array().unwrap().len(), plan.dispatches.len());
        for (index, dispatch) in plan.dispatches.iter().enumerate() {
            let step = &launch["dispatches"][index];
            assert_eq!(
                json!([step["entry"], step["grid"], step["parameters"]]),
                json!([dispatch.entry, dispatch.grid, dispatch.parameters])
            );
        }
        assert!(
            ["\"x\"", "\"y\"", "\"weights0\"", "\"scratch\""]
                .iter()
                .all(|name| text.contains(name)),
            "{text}"
        );

        let printed = sandbox.run(&format!("{emit} --shape 20x96x512")).succeeds().stdout;
        assert!(printed.contains(&text) && printed.contains(plan.source().trim_end()));
        let dequantize = matmul.plan_dequantize(&Tensor::new((), Element::F16, 96 * 512)).unwrap();
        assert!(sandbox.run(&emit).succeeds().stdout.contains(dequantize.name()));
    }
}

#[test]
fn ptx_needs_a_compiler_and_no_device() {
    let Some(sandbox) = emulated() else { return };
    let sandbox = sandbox.with_variable("NIBBLESMITH_EMULATOR_FAULT", "no_device");
    let emit = format!("emit --backend cuda {SMALL} --ptx --out out");
    sandbox.run(&emit).succeeds();
    let [x, y] = [256, 32].map(|len| Tensor::new((), Element::F32, len));
    let plan = Matmul::new::<Linear>(&Target::cuda(), [32, 256])
        .unwrap()
        .plan(&x, &Fused::none(), &y)
        .unwrap();
    assert!(sandbox.path(&format!("out/{}.ptx", plan.name())).is_file());
    sandbox.run(&format!("{emit} --arch 81")).fails(1, "compute_81");
}

#[test]
fn emit_for_an_architecture_adds_its_contenders() {
    let Some(sandbox) = emulated() else { return };
    let emit = "emit --json --backend cuda --scheme q4_0 --shape 16x96x512";
    assert_eq!(sandbox.run(emit).json().len(), 1);
    for (flags, count) in
        [("--arch 80", 0), ("--arch 90", 1), ("--arch 90 --ptx", 1), ("--arch 100", 0)]
    {
        let programs = sandbox.run(&format!("{emit} {flags}")).json();
        let has =
            |program: &&Value| program["source"].as_str().unwrap().contains("wgmma.mma_async");
        assert_eq!([programs.len(), programs.iter().filter(has).count()], [4 + count, count]);
        for kind in ["_mma_float_direct_m", "_mma_scaled_direct_m", "_mma_scaled_m"] {
            assert!(
                programs.iter().any(|it| it["name"].as_str().unwrap().contains(kind)),
                "{kind}"
            );
        }
    }
}

#[test]
#[ignore = "long"]
fn a_rebuilt_program_and_one_given_the_lock_file_run_the_winners() {
    let sandbox = user_crate("gpu_cycle", "\"cuda\"", include_str!("fixtures/gpu_program.rs"));
    let Some(sandbox) = with_emulator(sandbox).filter(|sandbox| adapter(sandbox).is_some()) else {
        return;
    };
    let winners = ["cuda", "wgsl"].map(|backend| {
        let tuned = sandbox
            .run(&format!(
                "tune --json --backend {backend} --scheme Linear --shape 1x32x256 {QUICK}"
            ))
            .json();
        assert_eq!(tuned[0]["kernel"], "Linear");
        tuned[0]["variant"].as_str().unwrap().to_owned()
    });
    let devices = Lock::read(&sandbox.path(FILE_NAME)).unwrap().devices;
    let (device, _) = devices.iter().find(|(_, entries)| entries[0].variant == winners[1]).unwrap();
    let sandbox = sandbox
        .with_variable("WGSL_DEVICE", format!("{} {}", device.microarchitecture, device.name));
    let run = |lock: Option<&str>| {
        let mut cargo = sandbox.command(env!("CARGO"), "run --quiet");
        let ran =
            Ran::from(cargo.envs(lock.map(|lock| ("NIBBLESMITH_LOCK", lock))).output().unwrap())
                .succeeds();
        Vec::from_iter(ran.stdout.lines().map(String::from))
    };
    assert_eq!(run(None), winners);

    // A default may have won, so the rest uses variants that are not defaults.
    let tuned = sandbox.read(FILE_NAME);
    let with =
        |[cuda, wgsl]: [&str; 2]| tuned.replace(&winners[0], cuda).replace(&winners[1], wgsl);
    let built_in = ["cuda-f32_matvec_m1_p2_w8", "wgsl-f32_matvec_m1_p2_v8_t128_k1"];
    let given = ["cuda-f32_matvec_m1_p2_w2", "wgsl-f32_matvec_m1_p2_v8_t128_k2"];
    sandbox.write(FILE_NAME, with(built_in));
    sandbox.write("given.lock", with(given));
    assert_eq!(run(None), built_in);
    assert_eq!(run(Some("given.lock")), given);
    let timed =
        sandbox.run(&format!("bench --json --backend cuda --shape 1x32x256 {QUICK}")).json();
    assert_eq!(
        json!([timed.len(), timed[0]["variant"], timed[0]["tuned"]]),
        json!([1, built_in[0], true])
    );

    let listed =
        sandbox.run("emit --backend wgsl --scheme Either --shape 1x32x256").succeeds().stdout;
    assert!(listed.contains("// u4b32_f32") && listed.contains("// u8b32_f32"));
    sandbox.run("emit --backend cuda --scheme Either").fails(2, "does not list cuda");
    sandbox.run("emit").fails(2, "no kernel of this crate lists cpu");
}
