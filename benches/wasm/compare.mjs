// Times simd128 and relaxed SIMD against the portable path, and writes results/wasm.md.
//
//     node benches/wasm/compare.mjs [build | time]
//
// Without an argument it does both. It needs Rust's target wasm32-unknown-unknown.
import assert from "node:assert";
import { execFileSync } from "node:child_process";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { cpus } from "node:os";
import { fileURLToPath } from "node:url";
import { setFlagsFromString } from "node:v8";

const FEATURES = { portable: "-simd128", simd128: "+simd128", relaxedsimd: "+simd128,+relaxed-simd" };
const [N, K, ROWS, ROUNDS, ROUND_MS] = [1024, 2048, [1, 4, 64], 5, 8];
const TRIPLE = "wasm32-unknown-unknown";
const inRoot = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));
const TARGET = inRoot("target/wasm");

function build() {
  copyFileSync(inRoot("Cargo.lock"), inRoot("benches/wasm/Cargo.lock"));
  for (const [set, features] of Object.entries(FEATURES)) {
    execFileSync("cargo", ["build", "--release", "--target", TRIPLE, "--target-dir", TARGET], {
      cwd: inRoot("benches/wasm"),
      env: { ...process.env, RUSTFLAGS: `-C target-feature=${features}` },
      stdio: "inherit",
    });
    copyFileSync(`${TARGET}/${TRIPLE}/release/products.wasm`, `${TARGET}/${set}.wasm`);
  }
}

function load(set) {
  const { exports } = new WebAssembly.Instance(new WebAssembly.Module(readFileSync(`${TARGET}/${set}.wasm`)));
  return { set, ...exports };
}

// A row of the table, or nothing past the last kernel.
function compare(builds, kernel, m) {
  const products = builds.map((build) => build.create(kernel, m, N, K));
  if (!products[0]) return;
  const sides = builds.map((build, index) => {
    const product = products[index];
    const text = Buffer.from(build.memory.buffer, build.describe(product));
    const [scheme, mode, set] = text.toString("utf8", 0, text.indexOf(0)).split(" ");
    assert.equal(set, build.set);
    return { scheme, mode, run: () => build.multiply(product), norm: build.multiply(product), times: [] };
  });
  for (let round = 0; round < ROUNDS; round++) {
    for (const side of sides) {
      const start = performance.now();
      let calls = 0;
      do side.run(), calls++;
      while (performance.now() - start < ROUND_MS);
      side.times.push((performance.now() - start) / calls);
    }
  }
  builds.forEach((build, index) => build.destroy(products[index]));
  const [{ scheme, mode, norm }] = sides;
  assert(sides.every((side) => Math.abs(side.norm / norm - 1) < 1e-4), "the builds disagree");
  const medians = sides.map((side) => side.times.sort((a, b) => a - b)[ROUNDS >> 1]);
  const speeds = medians.map((ms) => ((2 * m * N * K) / ms / 1e6).toFixed(1));
  const ratios = medians.slice(1).map((ms) => `${(medians[0] / ms).toFixed(1)}x`);
  return `| ${[scheme, `\`${mode}\``, m, ...speeds, ...ratios].join(" | ")} |`;
}

function time() {
  if (parseInt(process.versions.node) < 21) setFlagsFromString("--experimental-wasm-relaxed-simd");
  // The optimizing compiler from the start, which a long-running program reaches anyway.
  setFlagsFromString("--no-liftoff");
  const [builds, rows] = [Object.keys(FEATURES).map(load), []];
  for (let kernel = 0; ; kernel++) {
    const found = ROWS.map((m) => compare(builds, kernel, m));
    if (!found[0]) break;
    rows.push(...found);
  }
  const page = `# WebAssembly

\`node benches/wasm/compare.mjs\` writes this page. It ran under Node.js ${process.versions.node} on
${cpus()[0].model.trim()}, on one thread, with the default tiles.

One program is built three times: without vector instructions, which leaves the portable path, with
\`simd128\`, and with \`relaxed-simd\` too. The builds take turns for ${ROUNDS} rounds, and the median counts.
The weights are ${N} x ${K} and stay in the cache. A call includes quantizing the activations.
Speeds are billions of operations a second, and ratios are to the portable path.

| scheme | mode | M | portable | simd128 | relaxed | simd128, ratio | relaxed, ratio |
|---|---|--:|--:|--:|--:|--:|--:|
${rows.join("\n")}
`;
  writeFileSync(inRoot("results/wasm.md"), page);
  console.log(page);
}

const steps = { build, time };
for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(steps)) {
  assert(name in steps, `\`${name}\` is no step; the steps are build and time`);
  steps[name]();
}
