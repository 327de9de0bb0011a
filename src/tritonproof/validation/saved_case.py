"""A failing case in one .npz file, which replays with no reference and no tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, first_line
from tritonproof.tensors import Array, Arrays, alternatives_of
from tritonproof.triton.model import TritonModel
from tritonproof.validation.comparison import Expectation
from tritonproof.validation.diagnosis.shrinking import CONCURRENT_TRIES
from tritonproof.validation.exchange import exchange
from tritonproof.validation.judge import Ruling, rule_on_round
from tritonproof.validation.trial import Round, Trial

FORMAT_VERSION = 1


class _Index(BaseModel):
    """The JSON entry of the file. It maps tensor names to the entries that hold them."""

    format_version: int
    model: str
    repository: str | None
    model_version: int | None
    stage: str
    allowed: dict[str, float]
    tight: bool
    server_pads: bool
    rounds: list[list[dict[str, str]]]
    expected: list[dict[str, str]]
    significant: list[str]


@dataclass(frozen=True)
class SavedCase:
    """Everything is in the server's own names and types."""

    model: str
    # None for a server behind a URL. A relative path starts at the file's folder.
    repository: str | None
    model_version: int | None
    stage: str
    allowed: Mapping[str, float]
    tight: bool
    rounds: Sequence[Round]
    # For the requests of the last round.
    expected: Sequence[Expectation]

    @classmethod
    def of(cls, trial: Trial, rounds: Sequence[Round], stage: str) -> "SavedCase":
        assert trial.failure
        binding, ruling = trial.served.binding, trial.failure.ruling
        names = {name: info.name for name, info in binding.outputs.items()}
        names |= {alternatives_of(ours): alternatives_of(theirs) for ours, theirs in names.items()}
        expected = [trial.judge.expect(inputs) for inputs in rounds[-1]]
        return cls(
            trial.served.model.name,
            None,
            None,
            stage,
            {names[name]: value for name, value in ruling.allowed.items()},
            ruling.tight,
            [[binding.outgoing(inputs) for inputs in requests] for requests in rounds],
            [
                Expectation(
                    {names[n]: a for n, a in e.outputs.items()}, e.significant, e.server_pads
                )
                for e in expected
            ],
        )

    def replay(self, model: TritonModel) -> Ruling:
        """The worst ruling on the last round."""
        for _ in range(CONCURRENT_TRIES):
            for requests in self.rounds:
                outcomes = exchange(model, requests, asynchronous=len(requests) > 1)
            rulings = rule_on_round(self.expected, outcomes, self.allowed, self.tight)
            worst = max(rulings, key=lambda ruling: ruling.ratio)
            if not worst.passed:
                break
        return worst

    def save(self, path: Path) -> None:
        entries: Arrays = {}

        def put(array: Array) -> str:
            entries[f"tensor-{len(entries)}"] = array
            return next(reversed(entries))

        def put_all(arrays: Arrays) -> dict[str, str]:
            return {name: put(array) for name, array in arrays.items()}

        index = _Index(
            format_version=FORMAT_VERSION,
            model=self.model,
            repository=self.repository,
            model_version=self.model_version,
            stage=self.stage,
            allowed=dict(self.allowed),
            tight=self.tight,
            server_pads=self.expected[0].server_pads,
            rounds=[[put_all(inputs) for inputs in requests] for requests in self.rounds],
            expected=[put_all(each.outputs) for each in self.expected],
            significant=[put(each.significant) for each in self.expected],
        )
        entries["index"] = np.array(index.model_dump_json())
        np.savez_compressed(path, allow_pickle=False, **entries)

    @classmethod
    def load(cls, path: Path) -> "SavedCase":
        advice = "Give a case-N.npz from a report folder."
        entries = read_arrays(path, advice)
        try:
            return cls._from(_Index.model_validate_json(str(entries["index"])), entries, path)
        except (KeyError, ValueError, ValidationError) as error:
            raise InputError(f"Cannot read {path}: {first_line(error)}. {advice}") from error

    @classmethod
    def _from(cls, index: _Index, entries: Mapping[str, Array], path: Path) -> "SavedCase":
        def get_all(keys: dict[str, str]) -> Arrays:
            return {name: entries[key] for name, key in keys.items()}

        if index.format_version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a later tritonproof. Upgrade to replay it.")
        if not index.rounds or not 0 < len(index.rounds[-1]) == len(index.expected):
            raise ValueError("it holds nothing to compare")
        return cls(
            index.model,
            index.repository,
            index.model_version,
            index.stage,
            index.allowed,
            index.tight,
            [[get_all(keys) for keys in requests] for requests in index.rounds],
            [
                Expectation(get_all(keys), entries[mask], index.server_pads)
                for keys, mask in zip(index.expected, index.significant, strict=True)
            ],
        )
