"""Compares `nibblesmith quantize` with `llama-quantize`, as `llama-perplexity` judges them.

Each step leaves its result in the work folder, and is skipped when that is there.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import texts

ROOT = Path(__file__).resolve().parents[2]
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
FILE_TYPES = ["q4_0", "iq4_nl", "q4_k_m", "q3_k_m"]
CONTEXT, CALIBRATION_CHUNKS = 512, 32
# Files of llama.cpp whose sizes differ by less than this get one mix, for the smaller size.
SAME_SIZE = 0.01
FIGURES = {
    "kld": r"Mean\s+KLD:\s+(\S+)",
    "kld_error": r"Mean\s+KLD:\s+\S+ ±\s+(\S+)",
    "perplexity": r"Mean PPL\(Q\)\s+:\s+(\S+)",
    "same_top": r"Same top p:\s+(\S+)",
}


def run(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, check=False, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@dataclass
class Bench:
    arguments: argparse.Namespace
    name: str

    def path(self, what: str) -> Path:
        return Path(self.arguments.work, f"{self.name}-{what}")

    def make(self, what: str, *command: object) -> Path:
        """Runs `command` unless its result is there. `...` stands for the result's path."""
        path, draft = self.path(what), self.path(f"draft-{what}")
        if not path.exists():
            print(f"making {path.name}", file=sys.stderr, flush=True)
            run(*(draft if word is ... else word for word in command))
            draft.rename(path)
        return path

    def llama(self, program: str, model: Path, text: str, chunks: int) -> list[object]:
        return [
            *(self.arguments.llama_bin / program, "-m", model, "-f", self.arguments.work / text),
            *("-c", CONTEXT, "-b", CONTEXT, "--chunks", chunks, "-t", self.arguments.threads),
        ]

    def original(self) -> Path:
        folder = self.path("transformers")
        if not self.path("f16.gguf").exists():
            import transformers

            # Saving it again drops GPT-2's attention masks, which the converter refuses.
            for loader in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
                loader.from_pretrained(MODELS[self.name]).save_pretrained(folder)
        convert = self.arguments.llama_source / "convert_hf_to_gguf.py"
        path = self.make(
            "f16.gguf", sys.executable, convert, folder, "--outtype", "f16", "--outfile", ...
        )
        shutil.rmtree(folder, ignore_errors=True)
        return path

    def theirs(self, file_type: str) -> Path:
        model = self.original()
        command = self.llama("llama-imatrix", model, "calibration.txt", CALIBRATION_CHUNKS)
        importance = self.make("imatrix.gguf", *command, "--no-ppl", "-o", ...)
        program, threads = self.arguments.llama_bin / "llama-quantize", self.arguments.threads
        return self.make(
            f"{file_type}.gguf", program, "--imatrix", importance, model, ..., file_type, threads
        )

    def ours(self, what: str, *flags: object) -> Path:
        calibration = self.make(
            "calibration.gguf",
            *(sys.executable, "-P", ROOT / "python/nibblesmith/calibration.py", MODELS[self.name]),
            *("--text", self.arguments.work / "calibration.txt", "--out", ...),
            *("--tokens", CONTEXT * CALIBRATION_CHUNKS, "--context", CONTEXT),
        )
        return self.make(
            f"{what}.gguf",
            *(self.arguments.nibblesmith, "quantize", self.original(), *flags),
            *("--calibration", calibration, "--db", self.path("measurements.db"), "--out", ...),
        )

    def mix(self, rival: Path) -> Path:
        import gguf

        tensors = gguf.GGUFReader(rival).tensors
        bits = 8 * sum(it.n_bytes for it in tensors) / sum(it.n_elements for it in tensors)
        bits = int(1000 * bits) / 1000
        return self.ours(f"mix-{bits}", "--bits", bits)

    def judge(self, model: Path) -> dict[str, float]:
        chunks = self.arguments.chunks
        result = model.with_suffix(f".{chunks}.json")
        if not result.exists():
            command = self.llama("llama-perplexity", self.original(), "evaluation.txt", chunks)
            logits = self.make(f"logits-{chunks}", *command, "--kl-divergence-base", ...)
            print(f"judging {model.name}", file=sys.stderr, flush=True)
            command = self.llama("llama-perplexity", model, "evaluation.txt", chunks)
            output = run(*command, "--kl-divergence", "--kl-divergence-base", logits)
            found = {key: float(re.findall(pattern, output)[0]) for key, pattern in FIGURES.items()}
            result.write_text(json.dumps({**found, "bytes": model.stat().st_size}))
        return dict(json.loads(result.read_text()))

    def rows(self) -> None:
        rivals = {file_type: self.theirs(file_type) for file_type in self.arguments.types}
        sizes = {path: path.stat().st_size for path in rivals.values()}
        for file_type, rival in rivals.items():
            files, steps = {"llama-quantize": rival}, self.arguments.steps
            if "feedback" in steps:
                files["error feedback"] = self.ours(f"like-{file_type}", "--like", rival)
            if "mix" in steps:
                near = [it for it, size in sizes.items() if size > (1 - SAME_SIZE) * sizes[rival]]
                files["feedback and mix"] = self.mix(min(near, key=sizes.__getitem__))
            base = self.judge(rival)
            for method, path in files.items():
                found = self.judge(path)
                print(
                    f"| {self.name} | {file_type.upper()} | {method} | {found['bytes']:,} "
                    f"| {found['kld']:.4f} ± {found['kld_error']:.4f} "
                    f"| {100 * (found['kld'] / base['kld'] - 1):+.0f}% "
                    f"| {found['perplexity']:.2f} | {found['same_top']:.1f}% |",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder with room for 10 GB")
    parser.add_argument("--llama-source", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--llama-bin", type=Path, required=True, help="its built programs")
    parser.add_argument("--nibblesmith", type=Path, default=ROOT / "target/release/nibblesmith")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--types", nargs="+", choices=FILE_TYPES, default=FILE_TYPES)
    steps = ["feedback", "mix"]
    parser.add_argument("--steps", nargs="*", choices=steps, default=steps)
    parser.add_argument("--chunks", type=int, default=40, help=f"of {CONTEXT} tokens, to judge on")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    parser.add_argument("--keep-logits", action="store_true", help="they take gigabytes")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    texts.write(arguments.work)
    print("| model | size of | method | bytes | KL divergence | change | perplexity | same top |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.models:
        bench = Bench(arguments, name)
        bench.rows()
        if not arguments.keep_logits:
            bench.path(f"logits-{arguments.chunks}").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
