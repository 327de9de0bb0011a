"""Compare our KL divergence of SmolLM2's GGUF files with llama-perplexity's, on the same text."""

import json
import re
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import transformers

import tritonproof
from tests.support.llama_cpp import program, serving, write_llama
from tritonproof.tasks.sample_text import sample_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLAIMS = {"Q8_0": "int8", "Q5_0": "int8", "Q4_0": "int4"}
CHUNKS = 3
CHUNK_TOKENS = 128


def run(name: str, *words: object) -> str:
    done = subprocess.run([program(name), *map(str, words)], capture_output=True, check=True)
    return (done.stdout + done.stderr).decode(errors="replace")


def perplexity(file: str, *flags: str) -> str:
    sizes = ("-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS, "--chunks", CHUNKS)
    base = ("--kl-divergence-base", "base.bin")
    return run("llama-perplexity", "-m", file, "-f", "text.txt", *sizes, *base, *flags)


def write_text() -> None:
    """llama-perplexity scores the second half of each chunk, and we score all of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer.encode(sample_text())
    chunks = np.reshape(ids[: CHUNKS * CHUNK_TOKENS], (CHUNKS, -1))
    rows = (json.dumps({"prompt": tokenizer.decode(each)}) for each in chunks)
    Path("text.jsonl").write_text("\n".join(rows))
    Path("text.txt").write_text(sample_text())


def main() -> None:
    write_text()
    write_llama(MODEL, "f16.gguf", np.float16, splitting="smollm")
    perplexity("f16.gguf")
    given = {"reference": MODEL, "data": "text.jsonl", "ignore": ["chat", "stream"]}
    given["task_options"] = {"max_new_tokens": 4, "long_prompt_tokens": 0}
    for kind, claim in CLAIMS.items():
        run("llama-quantize", "f16.gguf", "q.gguf", kind)
        # A server decodes one token at a time, for which llama.cpp has other kernels.
        said = perplexity("q.gguf", "--kl-divergence", "-ub", "1")
        theirs = float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", said)[0])
        with serving("q.gguf", "-c", 1024, "-t", 2) as place:
            report = tritonproof.validate("m", precision=claim, **given, **place)
        ours = report.divergence["kl_on_given_text"]
        print(f"{kind}: {ours:.4f} against {theirs:.4f} ({ours / theirs:.2f}x)", end="; ")
        print(f"as {claim}: {report.verdict}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
