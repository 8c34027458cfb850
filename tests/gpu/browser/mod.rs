//! WGSL in headless Chromium, whose compiler is stricter than wgpu's. The page gets nothing but
//! plans and bytes, as another engine would.

mod server;

use std::process::{Child, Command, Stdio};

use nibblesmith::Result;
use nibblesmith::gpu::{Binding, Dialect, Dispatch, Plan, Resource, Target};
use serde_json::json;
use tempfile::TempDir;

use self::server::Server;
use crate::device::{Device, Fuse, Host, Weights};
use crate::skip::skip;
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
    pub fn run(
        &mut self,
        plan: &Plan,
        shards: &[Vec<u8>],
        inputs: &[Vec<u8>],
        outputs: &mut [Vec<u8>],
    ) {
        let scratch = [vec![0xff; plan.scratch_bytes as usize]];
        let kinds = [
            (Resource::Weights as fn(_) -> _, shards),
            (Resource::Input, inputs),
            (Resource::Output, &*outputs),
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
        let dispatches: Vec<_> = plan.dispatches.iter().map(describe).collect();
        let (name, source) = (plan.name(), plan.source());
        let job =
            json!({ "name": name, "source": source, "dispatches": dispatches, "buffers": buffers });
        self.server.send(&[format!("{job}\n").into_bytes(), contents].concat());
        let results = self.server.receive().unwrap_or_else(|error| panic!("{name}: {error}"));
        let mut rest = &results[..];
        for output in outputs {
            let len = output.len();
            output.copy_from_slice(&rest[..len]);
            rest = &rest[len.next_multiple_of(4)..];
        }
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

impl Device for Browser {
    const KEEPS_NAN: bool = true;

    fn target(&self) -> Target {
        self.target.clone()
    }

    fn matmul(
        &mut self,
        weights: &Weights,
        x: &Host,
        epilogue: &impl Fuse,
        operands: &[Host],
        y: &mut Host,
    ) -> Result<()> {
        let tensors: Vec<_> = operands.iter().map(|operand| operand.tensor(operand)).collect();
        let epilogue = epilogue.fuse(&tensors);
        let plan = weights.matmul.plan(&x.tensor(x), &epilogue, &y.tensor(()))?;
        let inputs = [x].into_iter().chain(epilogue.tensors().map(|tensor| *tensor.buffer()));
        let inputs: Vec<_> = inputs.map(|host| host.bytes.clone()).collect();
        self.run(&plan, &weights.shards, &inputs, std::slice::from_mut(&mut y.bytes));
        Ok(())
    }

    fn dequantize(&mut self, weights: &Weights, y: &mut Host) -> Result<()> {
        let plan = weights.matmul.plan_dequantize(&y.tensor(()))?;
        self.run(&plan, &weights.shards, &[], std::slice::from_mut(&mut y.bytes));
        Ok(())
    }
}

#[test]
fn plans_alone_give_right_answers() {
    let Some(mut browser) = open() else { return };
    suite::awkward_numerics(&mut browser);
    suite::empty_sizes(&mut browser);
    browser.target = browser.target().binding_bytes(6144);
    suite::epilogues_agree_with_the_cpu(&mut browser);
    browser.target = Target::wgsl();
    suite::gaps_between_rows_are_neither_read_nor_written(&mut browser);
}
