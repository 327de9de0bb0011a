"""Peak memory of `check`, with its server, on a tiny ModernBERT that takes 8,192 tokens."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from tests.support import zoo


def save_model(folder):
    special = dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 1)
    config = transformers.ModernBertConfig(
        vocab_size=zoo.VOCABULARY_SIZE,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8192,
        pad_token_id=0,
        **special,
    )
    torch.manual_seed(0)
    transformers.ModernBertForSequenceClassification(config).save_pretrained(folder)
    zoo.byte_tokenizer("<s> $A </s>").save_pretrained(folder)


def main():
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "model"))
        command = [sys.executable, "-m", "tritonproof", "check", "./model", "--no-cache"]
        process = psutil.Popen(command, cwd=folder, stderr=subprocess.STDOUT)
        together = largest = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [p.memory_info().rss for p in (process, *process.children(recursive=True))]
                together = max(together, sum(sizes))
                largest = max(largest, *sizes)
            time.sleep(0.02)
    print(f"All processes: {together / 2**30:.2f} GiB. The largest: {largest / 2**30:.2f} GiB.")


if __name__ == "__main__":
    main()
