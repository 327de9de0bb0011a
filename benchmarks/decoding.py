"""Greedy decoding on Triton against `generate` in torch, for one prompt at a time."""

import statistics
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

import tritonproof
from benchmarks.common import alternating, speed_ratio
from tritonproof.decoding.settings import Settings
from tritonproof.deployments import deployment_on
from tritonproof.serving.server import attach
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

PROMPT, TOKENS = "Once upon a time, in a village by the sea, there lived", 32


def measure(name, repository):
    exported = tritonproof.export(name, repository=repository).name
    task, model = (
        open_task(load_spec(name, {})),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    ids, lengths = (
        torch.tensor([task.encode(PROMPT)]),
        {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS},
    )

    def in_torch():
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )

    with (
        tritonproof.serve(exported, repository=repository) as running,
        attach(running.grpc_address, ServerSpec()) as server,
    ):
        generator = deployment_on(server, exported, None).connect_text(task.defaults).generator

        def served():
            return generator.generate([PROMPT], Settings(**lengths))[0]

        assert served().tokens == in_torch()[0, -TOKENS:].tolist()
        seconds = alternating({"served": served, "torch": in_torch}, 7)
    rates = {side: round(TOKENS / statistics.median(each), 1) for side, each in seconds.items()}
    print(
        f"{name}: tokens a second {rates}, {speed_ratio(seconds, 'served', 'torch'):.2f}x",
        flush=True,
    )


def main():
    """An argument names a repository to keep the exports in."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            measure(name, sys.argv[1] if sys.argv[1:] else folder)


if __name__ == "__main__":
    main()
