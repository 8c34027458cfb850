// Runs the `main` of a module that was built for wasm32-unknown-unknown.
import { readFileSync } from "node:fs";
import { setFlagsFromString } from "node:v8";

// There relaxed SIMD is an experiment, whose dot product the baseline compiler gets wrong.
if (parseInt(process.versions.node) < 21) {
  ["--experimental-wasm-relaxed-simd", "--no-liftoff"].forEach((flag) => setFlagsFromString(flag));
}

const print = (at, length) => console.log(Buffer.from(exports.memory.buffer, at, length).toString());
const module = new WebAssembly.Module(readFileSync(process.argv[2]));
const { exports } = new WebAssembly.Instance(module, { host: { print } });
process.exitCode = exports.main(0, 0);
