//! WGSL in headless Chromium, whose compiler is stricter than wgpu's. The page gets nothing but
//! plans and bytes, as another engine would.

mod server;

use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nibblesmith::affine::Storage;
use nibblesmith::gpu::{Binding, Dialect, Dispatch, Plan, Resource, Target, Tensor};
use nibblesmith_check::gpu::affine::{Conversion, Layout, scales};
use nibblesmith_check::gpu::engines::Call;
use nibblesmith_check::gpu::layers::ConvLayer;
use nibblesmith_check::gpu::matmul::Packed;
use nibblesmith_check::gpu::{Device, Fuse, Host};
use nibblesmith_check::skip;
use serde_json::json;
use tempfile::TempDir;

use self::server::Server;
use crate::suite;

pub struct Browser {
    /// At first, with every optional feature that the browser has.
    pub target: Target,
    server: Server,
    process: Child,
    _profile: TempDir,
}

/// `None` after reporting a skip.
pub fn open() -> Option<Browser> {
    let (server, profile) = (Server::start(), TempDir::new().unwrap());
    let start = |program: &str| {
        let mut command = Command::new(program);
        // Chromium refuses to start its sandbox as root, who would own the profile.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&profile.path().metadata().unwrap()) == 0 {
            command.arg("--no-sandbox");
        }
        // The browser sees no page but ours, and finds no other host.
        command.args(["--headless", "--enable-unsafe-webgpu", "--no-first-run"]);
        command.args(["--disable-background-networking", "--no-proxy-server"]);
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", profile.path().display())).arg(&server.address);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
    };
    let Some(process) = ["chromium", "chromium-browser"].into_iter().find_map(start) else {
        skip("Chromium is not installed");
        return None;
    };
    let mut browser = Browser { target: Target::wgsl(), server, process, _profile: profile };
    let features = browser.server.receive().map_err(|why| skip(format!("Chromium: {why}"))).ok()?;
    let has = |name: &str| features.split(|&byte| byte == b' ').any(|word| word == name.as_bytes());
    browser.target = Target::wgsl()
        .subgroups(has("subgroups").then_some(Dialect::Browser))
        .packed_dot(has("packed_4x8_integer_dot_product"))
        .f16(has("shader-f16"));
    Some(browser)
}

impl Browser {
    /// Runs any plan, on scratch that is full of NaN. A warning from the compiler is a failure.
    fn run<'a>(
        &mut self,
        plan: &Plan,
        shards: &[Vec<u8>],
        inputs: impl Iterator<Item = &'a Host>,
        y: &mut Host,
    ) -> Result<()> {
        self.run_all(std::slice::from_ref(plan), shards, inputs, None, std::slice::from_mut(y))
    }

    fn run_all<'a>(
        &mut self,
        plans: &[Plan],
        shards: &[Vec<u8>],
        inputs: impl Iterator<Item = &'a Host>,
        choices: Option<&Host>,
        ys: &mut [Host],
    ) -> Result<()> {
        let bytes = |host: &Host| host.buffer.clone();
        let (inputs, outputs) =
            (Vec::from_iter(inputs.map(bytes)), Vec::from_iter(ys.iter().map(bytes)));
        let scratch_bytes = plans.iter().map(|plan| plan.scratch_bytes).max().unwrap();
        let (choices, scratch) = (choices.map(bytes), [vec![0xff; scratch_bytes as usize]]);
        let kinds = [
            (Resource::Weights as fn(_) -> _, shards),
            (Resource::Input, &inputs),
            (Resource::Output, &outputs),
            (|_| Resource::Choices, choices.as_slice()),
            (|_| Resource::Scratch, &scratch[..]),
        ];
        let (mut buffers, mut contents) = (Vec::new(), Vec::new());
        for (resource, all) in kinds {
            for (index, bytes) in all.iter().enumerate() {
                let size = bytes.len().next_multiple_of(4);
                buffers
                    .push(json!({ "resource": format!("{:?}", resource(index)), "bytes": size }));
                contents.extend_from_slice(bytes);
                contents.resize(contents.len().next_multiple_of(4), 0);
            }
        }
        let described = Vec::from_iter(plans.iter().map(|plan| {
            let dispatches: Vec<_> = plan.dispatches.iter().map(describe).collect();
            json!({ "name": plan.name(), "source": plan.source(), "dispatches": dispatches })
        }));
        let (job, name) = (json!({ "plans": described, "buffers": buffers }), plans[0].name());
        self.server.send(&[format!("{job}\n").into_bytes(), contents].concat());
        let results = self.server.receive().unwrap_or_else(|error| panic!("{name}: {error}"));
        let mut start = 0;
        for y in ys {
            let len = y.buffer.len();
            y.buffer.copy_from_slice(&results[start..][..len]);
            start += len.next_multiple_of(4);
        }
        Ok(())
    }
}

fn describe(Dispatch { entry, grid, bindings, parameters, .. }: &Dispatch) -> serde_json::Value {
    let binding = |Binding { resource, offset, bytes, writable, .. }: &Binding| {
        let resource = format!("{resource:?}");
        json!({ "resource": resource, "offset": offset, "bytes": bytes, "writable": writable })
    };
    let bindings: Vec<_> = bindings.iter().map(binding).collect();
    json!({ "entry": entry, "grid": grid, "bindings": bindings, "parameters": parameters })
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Its buffers stay on the host between calls.
impl Device for Browser {
    type Buffer = Vec<u8>;
    type Weights = Packed;

    fn target(&self) -> &Target {
        &self.target
    }

    fn upload(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(bytes.into())
    }

    fn download(&mut self, buffer: &Vec<u8>) -> Result<Vec<u8>> {
        Ok(buffer.clone())
    }

    fn upload_weights(&mut self, packed: &Packed) -> Result<Packed> {
        Ok(packed.clone())
    }

    fn multiply(
        &mut self,
        w: &Packed,
        x: &Host,
        epilogue: &impl Fuse,
        operands: &[Host],
        y: &mut Host,
    ) -> Result<()> {
        let epilogue = epilogue.fuse(&tensors(operands));
        let plan = w.matmul.plan(&tensor(x), &epilogue, &tensor(y))?;
        self.run(
            &plan,
            &w.shards,
            [x].into_iter().chain(epilogue.tensors().map(|it| *it.buffer())),
            y,
        )
    }

    fn dequantize(&mut self, w: &Packed, y: &mut Host) -> Result<()> {
        self.run(&w.matmul.plan_dequantize(&tensor(y))?, &w.shards, std::iter::empty(), y)
    }

    fn convolve(
        &mut self,
        layer: &ConvLayer,
        x: &Host,
        epilogue: &impl Fuse,
        operands: &[Host],
        y: &mut Host,
    ) -> Result<()> {
        let epilogue = epilogue.fuse(&tensors(operands));
        let plan =
            layer.convolution.plan(&tensor(x), layer.input.clone(), &epilogue, &tensor(y))?;
        self.run(
            &plan,
            &layer.shards,
            [x].into_iter().chain(epilogue.tensors().map(|it| *it.buffer())),
            y,
        )
    }

    fn engine_call(&mut self, call: &Call<Vec<u8>>, ys: &mut [Host]) -> Result<()> {
        let (plans, shards) =
            call.plans(&self.target, &Vec::from_iter(ys.iter().map(|y| y.form)))?;
        let epilogues = call.epilogues(tensor);
        let operands =
            epilogues.iter().flat_map(|epilogue| epilogue.tensors().map(|it| *it.buffer()));
        self.run_all(&plans, &shards, [call.x].into_iter().chain(operands), call.choices, ys)
    }

    fn convert<Q: Storage>(
        &mut self,
        conversion: &Conversion<Q>,
        x: &Host,
        parameters: &[Host],
        y: &mut Host,
    ) -> Result<()> {
        let (target, scales) = (&self.target, scales(tensors(parameters)));
        let plan = match *conversion {
            Conversion::Quantize(Layout::Affine(affine, shape)) => {
                affine.plan_quantize(target, &tensor(x), shape, scales.as_ref())
            }
            Conversion::Dequantize(Layout::Affine(affine, shape)) => {
                affine.plan_dequantize(target, shape, scales.as_ref(), &tensor(y))
            }
            Conversion::Quantize(Layout::Burn(burn)) => {
                burn.plan_quantize(target, &tensor(x), &scales.context("no scale")?)
            }
            Conversion::Dequantize(Layout::Burn(burn)) => burn.plan_dequantize(target, &tensor(y)),
        }?;
        self.run(&plan, &[], [x].into_iter().chain(parameters), y)
    }
}

fn tensor(host: &Host) -> Tensor<&Host> {
    host.form.tensor(host)
}

fn tensors(hosts: &[Host]) -> Vec<Tensor<&Host>> {
    hosts.iter().map(tensor).collect()
}

#[test]
#[ignore = "long"]
fn plans_alone_give_right_answers() {
    let Some(mut browser) = open() else { return };
    suite::awkward_numerics(&mut browser);
    suite::empty_sizes(&mut browser);
    browser.target = browser.target.clone().binding_bytes(6144);
    suite::epilogues_agree_with_the_cpu(&mut browser);
    browser.target = Target::wgsl();
    suite::gaps_between_rows_are_neither_read_nor_written(&mut browser);
}
