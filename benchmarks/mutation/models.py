"""The four models that are mutated: how each is made, and which inputs are valid for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.mutation import modules
from tests.support import zoo

# The largest batch that an exported config accepts.
BATCH = 16
POSITIONS = 64
IMAGE_SIZE = 32


def _text_batch(random):
    """Any ids at any length, padded on the right, with a second segment in half of the rows."""
    width = random.integers(2, POSITIONS + 1)
    places = np.arange(width)
    lengths = random.integers(2, width + 1, (BATCH, 1))
    lengths[0] = width
    mask = (places < lengths).astype(np.int64)
    return {
        "input_ids": random.integers(zoo.VOCABULARY_SIZE, size=mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": (places >= random.integers(1, 2 * lengths)) * mask,
    }


def _image_batch(random):
    """Coloured noise at every scale from one pixel to the whole picture, in 256 levels."""
    pixels = np.zeros((BATCH, 3, IMAGE_SIZE, IMAGE_SIZE))
    for cells in (1, 2, 4, 8, 16, 32):
        strength = random.uniform(0, 0.4, (BATCH, 1, 1, 1))
        noise = strength * random.normal(size=(BATCH, 3, cells, cells))
        pixels += noise.repeat(IMAGE_SIZE // cells, 2).repeat(IMAGE_SIZE // cells, 3)
    levels = np.round((pixels.clip(-1, 1) + 1) * 127.5)
    return {"pixel_values": (levels / 127.5 - 1).astype(np.float32)}


def _tabular_batch(random):
    return {"features": random.normal(size=(BATCH, modules.FEATURES)).astype(np.float32)}


def _recommender_batch(random):
    return {
        "user": random.integers(modules.USERS, size=BATCH),
        "item": random.integers(modules.ITEMS, size=BATCH),
    }


def _save_text(folder):
    import transformers

    config = transformers.BertConfig(
        vocab_size=zoo.VOCABULARY_SIZE,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=POSITIONS,
        initializer_range=32**-0.5,
        id2label={0: "NEGATIVE", 1: "POSITIVE"},
    )
    torch.manual_seed(0)
    modules.roughen(transformers.BertForSequenceClassification(config)).save_pretrained(folder)
    zoo.byte_tokenizer("<s> $A </s>").save_pretrained(folder)


def _save_image(folder):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        layer_type="basic",
        image_size=IMAGE_SIZE,
        num_labels=8,
    )
    torch.manual_seed(0)
    modules.roughen(transformers.ResNetForImageClassification(config)).save_pretrained(folder)
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


@dataclass(frozen=True)
class BenchmarkModel:
    """A model to mutate, and the way to draw a sample of its valid inputs."""

    name: str
    draw_batch: Callable
    batches: int
    # A transformers model has these two. A plain module has a factory of its name instead.
    task: str | None = None
    save: Callable | None = None

    def source(self, folder):
        """Return the model as a spec names it. A checkpoint is saved under `folder` once."""
        if not self.save:
            return f"{modules.__name__}:{self.name}"
        path = folder / self.name
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            self.save(unfinished)
            unfinished.rename(path)
        return str(path)

    def sample(self, seed):
        """Return batches of valid inputs, drawn with no help from tritonproof."""
        random = np.random.default_rng(seed)
        return [self.draw_batch(random) for _ in range(self.batches)]

    def torch_outputs(self, folder, sample):
        """Run the fp32 torch model on the sample, and return one row for each input."""
        if self.save:
            import transformers

            source = self.source(folder)
            [architecture] = transformers.AutoConfig.from_pretrained(source).architectures
            module = getattr(transformers, architecture).from_pretrained(source)
        else:
            module, _ = getattr(modules, self.name)()
        with torch.no_grad():
            results = [module(**{n: torch.tensor(a) for n, a in feed.items()}) for feed in sample]
        return torch.cat([result.logits if self.save else result for result in results]).numpy()


MODELS = {
    model.name: model
    for model in (
        BenchmarkModel("text", _text_batch, 128, "text-classification", _save_text),
        BenchmarkModel("image", _image_batch, 128, "image-classification", _save_image),
        BenchmarkModel("tabular", _tabular_batch, 1024),
        BenchmarkModel("recommender", _recommender_batch, 2048),
    )
}
