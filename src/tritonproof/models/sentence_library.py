"""sentence-transformers itself, as the reference's way from a text to its vector."""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.library_errors import loading

_TOKENS = "token_embeddings"
_VECTOR = "sentence_embedding"


def open_sentence_model(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    """Return the library's model with every module but the encoder, whose weights stay unread."""
    import sentence_transformers
    import transformers
    from sentence_transformers.base.modules import Transformer

    with tempfile.TemporaryDirectory() as folder, loading("the sentence model", checkpoint.label):
        # The config and the tokenizer may have come from elsewhere than the library's own files.
        checkpoint.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        _copy_sentence_files(checkpoint, Path(folder))
        trusted = checkpoint.trusts_remote_code
        with torch.device("meta"):
            encoder = transformers.AutoModel.from_config(
                checkpoint.config, trust_remote_code=trusted
            )
        with patch.object(Transformer, "_load_model", return_value=encoder.to_empty(device="cpu")):
            model = sentence_transformers.SentenceTransformer(
                folder, device="cpu", trust_remote_code=trusted, local_files_only=True
            )
        encoder.to_empty(device="meta")
    return model.eval()


def _copy_sentence_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Files that were written by hand may lack the names and the width, which change no vector."""
    listing = checkpoint.file("modules.json")
    if listing is None:
        return
    for path in listing.parent.glob("*sentence_*.json"):
        shutil.copyfile(path, folder / path.name)
    modules = checkpoint.json_file(listing.name)
    named = [{"name": str(number)} | module for number, module in enumerate(modules)]
    (folder / listing.name).write_text(json.dumps(named))
    for module in modules[1:]:
        if (listing.parent / module["path"]).is_dir():
            shutil.copytree(listing.parent / module["path"], folder / module["path"])
    pooling = folder / modules[1]["path"] / "config.json"
    settings = json.loads(pooling.read_bytes())
    if not any("dimension" in key for key in settings):
        settings["embedding_dimension"] = checkpoint.config.hidden_size
        pooling.write_text(json.dumps(settings))


def sentence_features(model: Any, text: str, max_length: int | None = None) -> dict[str, Any]:
    """Return what `encode` gives the encoder for one text, with the model's default prompt."""
    prompt = model.prompts.get(model.default_prompt_name)
    return dict(model.preprocess([text], prompt=prompt, max_length=max_length))


class LibraryEncoder(torch.nn.Module):  # type: ignore[misc]
    """An encoder followed by the library's own modules. Each row is pooled without its padding."""

    def __init__(self, encoder: Any, model: Any) -> None:
        super().__init__()
        _, pooling, *later = model
        self.encoder = encoder
        self.pooling = copy.deepcopy(pooling)
        self.head = torch.nn.Sequential(*copy.deepcopy(later))
        self._truncate_dim = model.truncate_dim
        features = sentence_features(model, "a")
        self._prompt = {key: features[key] for key in features.keys() & {"prompt_length"}}

    def forward(self, **inputs: Any) -> dict[str, Any]:
        """Return the encoder's own outputs, and the sentence embedding."""
        outputs = dict(self.encoder(**inputs))
        vectors = []
        for states, mask in zip(
            outputs["last_hidden_state"], inputs["attention_mask"], strict=True
        ):
            places = mask.nonzero()[:, 0].tolist() or [0]
            real = slice(places[0], places[-1] + 1)
            row = {_TOKENS: states[real][None], "attention_mask": mask[real][None], **self._prompt}
            vectors.append(self.pooling(row)[_VECTOR])
        vector = self.head({_VECTOR: torch.cat(vectors)})[_VECTOR]
        tensors = {name: each for name, each in outputs.items() if torch.is_tensor(each)}
        return tensors | {_VECTOR: vector[:, : self._truncate_dim]}
