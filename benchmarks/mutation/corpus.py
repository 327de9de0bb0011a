"""The work folder: the exports, their true mutants and the peers' verdicts, each made once."""

import hashlib
import itertools
import json
import shutil
import subprocess
import sys
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import onnx

import tritonproof
from benchmarks.mutation.ground_truth import BrokenGraph, GroundTruth
from benchmarks.mutation.models import MODELS
from benchmarks.mutation.mutations import mutate
from tritonproof.model_repository import config as configs

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """A model in the benchmark's repository: a true mutant, or a control if it has no `kind`."""

    id: str
    precision: str
    model: str
    kind: str | None = None
    description: str = "unmutated"
    # These three are those of its Deviation.
    largest: float = 0
    threshold: float = 0
    share: float = 0


class Corpus:
    """The mutants of one seed, in a Triton model repository that holds no manifests."""

    def __init__(self, work, seed):
        self.seed = seed
        self.checkpoints = work / "checkpoints"
        self.exports = work / "exports"
        self.folder = work / f"seed-{seed}-v{FORMAT_VERSION}"
        self.repository = self.folder / "repository"
        self.repository.mkdir(parents=True, exist_ok=True)

    def source(self, model):
        """Return the torch model of that name, as a spec names it."""
        return MODELS[model].source(self.checkpoints)

    def entries(self, precision, count):
        """Return each model's control and its true mutants, which number `count` in all."""
        shares = [len(range(place, count, len(MODELS))) for place in range(len(MODELS))]
        return [
            entry
            for model, share in zip(MODELS, shares, strict=True)
            for entry in MutantSeries(self, precision, model).first(share)
        ]

    def peer_verdicts(self, entries, python):
        """Return whether each peer raised an alarm. With `python`, missing verdicts are made."""
        path = self.folder / "peers.json"
        verdicts = json.loads(path.read_text()) if path.exists() else {}
        jobs = {
            entry.id: {
                "onnx": str(self.repository / entry.id / "1/model.onnx"),
                "reference": self.source(entry.model),
                "task": MODELS[entry.model].task,
            }
            for entry in entries
            if entry.id not in verdicts
        }
        if jobs and python:
            answers = self.folder / "new-peers.json"
            command = [python, "-m", "benchmarks.peers", answers]
            project = Path(__file__).parents[2]
            subprocess.run(command, input=json.dumps(jobs), text=True, check=True, cwd=project)
            verdicts |= json.loads(answers.read_text())
            answers.write_text(json.dumps(verdicts))
            answers.replace(path)
        return verdicts


class MutantSeries:
    """The numbered mutations of one export. A longer series starts with the shorter one."""

    def __init__(self, corpus, precision, model):
        self._corpus = corpus
        self._precision = precision
        self._model = MODELS[model]
        self._name = f"{precision}-{model}"
        self._export = corpus.exports / self._name
        self._log = corpus.folder / f"{self._name}.jsonl"

    def first(self, count):
        """Return the control and the first `count` true mutants, drawing any that are missing."""
        control = Entry(f"{self._name}-control", self._precision, self._model.name)
        if not self._log.exists():
            self._deploy(control.id, self._honest)
            self._log.touch()
        draws = [json.loads(line) for line in self._log.read_text().splitlines()]
        for number in itertools.count(len(draws)):
            mutants = [Entry(**draw["entry"]) for draw in draws if draw["outcome"] == "wrong"]
            if len(mutants) >= count:
                break
            draws.append(self._draw(number, {draw["digest"] for draw in draws}))
            with self._log.open("a") as log:
                print(json.dumps(draws[-1]), file=log)
        print(f"{self._name}: {len(mutants)} true mutants in {len(draws)} draws", file=sys.stderr)
        return [control, *mutants[:count]]

    def _draw(self, number, seen):
        name = f"{self._name}-{number}"
        seed = [self._corpus.seed, zlib.crc32(self._name.encode()), number]
        mutant, kind, description = mutate(self._honest, seed, self._sample)
        draw = {"digest": hashlib.sha256(mutant.SerializeToString()).hexdigest()}
        if draw["digest"] in seen:
            return draw | {"outcome": "repeated"}
        try:
            deviation = self._truth.measure(mutant)
        except BrokenGraph:
            return draw | {"outcome": "broken"}
        if deviation.is_wrong:
            self._deploy(name, mutant)
        entry = Entry(
            name, self._precision, self._model.name, kind, description, **asdict(deviation)
        )
        outcome = "wrong" if deviation.is_wrong else "harmless"
        return draw | {"outcome": outcome, "entry": asdict(entry)}

    def _deploy(self, name, graph):
        folder = self._corpus.repository / name
        # The config may name other files of the export, such as its labels.
        own = shutil.ignore_patterns("manifest.json", "model.onnx*")
        shutil.copytree(self._export / "1", folder / "1", ignore=own, dirs_exist_ok=True)
        onnx.save(graph, folder / "1/model.onnx")
        config = configs.read(self._export) | {"name": name}
        (folder / "config.pbtxt").write_text(configs.render(config))

    @cached_property
    def _honest(self):
        if not self._export.exists():
            tritonproof.export(
                self._corpus.source(self._model.name),
                name=self._name,
                repository=self._corpus.exports,
                precision=self._precision,
            )
        return onnx.load(self._export / "1/model.onnx")

    @cached_property
    def _sample(self):
        return self._model.sample(self._corpus.seed)

    @cached_property
    def _truth(self):
        expected = self._model.torch_outputs(self._corpus.checkpoints, self._sample)
        return GroundTruth(self._honest, self._precision, self._sample, expected)
