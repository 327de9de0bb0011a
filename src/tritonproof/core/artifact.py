"""A served model's files, run in process as a third party. `formats` has the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from tritonproof.core.constants import Constant
from tritonproof.core.generation import Generator
from tritonproof.core.results import Diagnosis
from tritonproof.core.runner import DeclaredRunner, Runner
from tritonproof.tensors import Array, Arrays, Signature


class UnknownScheme(Exception):
    """A file is quantised in a way that cannot be undone."""


@dataclass(frozen=True)
class Quantisation:
    """What a file shows of how it was quantised."""

    is_quantised: bool
    has_weights: bool = False
    # Whether each output channel of every weight has a scale of its own, as in our exports.
    by_channel: bool = False
    # Whether its activations may be clipped to ranges from calibration, as extreme probes are.
    may_clip: bool = True


class InnerValues(Protocol):
    """The values that pass between the operations of a file."""

    def names(self) -> list[str]:
        """Name them all."""

    def by_module(self) -> Mapping[str, list[str]]:
        """Name those that leave each torch module. It is empty if the file names no modules."""

    def exposing(self, names: Collection[str]) -> Runner:
        """Load the file so that it gives these values beside its outputs. Raises LoadRefused."""


@dataclass(frozen=True)
class Artifact(ABC):
    """A file that a served model runs. A subclass writes `load`, and may offer the rest."""

    # What runs it in process: its name in a report, and its Python distribution.
    runtime: ClassVar[str]
    library: ClassVar[str]
    # Whether loading it can run any code.
    is_program: ClassVar[bool] = False

    # What a report calls the file.
    label: str
    # The model whose folder holds it, which may be a step of the one on trial.
    model: str
    # Whether the server runs this very file, with no script or other step around it.
    whole: bool

    @abstractmethod
    def load(self, like: Signature) -> DeclaredRunner:
        """Load the file, or raise LoadRefused. `like` is for a file that declares no tensors."""

    def rivals(self) -> Sequence["Artifact"]:
        """Return the files beside it that the config passes over."""
        return ()

    def unoptimised(self) -> tuple["Artifact", str] | None:
        """Return the same file with the runtime's optimisations off, and how to serve it so."""
        return None

    def as_server_computes(self) -> tuple["Artifact", str] | None:
        """Return the same file in a lower precision that its runtime chooses, and what to say."""
        return None

    def frozen_output(self, loaded: Signature) -> str | None:
        """Name an output with an axis that is declared dynamic, and that cannot vary."""
        return None

    def stored_precision(self) -> str:
        """Return the precision of its weights."""
        return "fp32"

    def weights(self) -> Iterable[Array] | None:
        """Return its matrices, kernels and tables."""
        return None

    def constants(self) -> Iterable[Constant]:
        """Return the numbers and strings that it holds inputs against. It is read, and not run."""
        return ()

    def inner_values(self) -> InnerValues | None:
        """Return a way to look inside it while it runs."""
        return None

    def quantisation(self) -> Quantisation | None:
        """Return how it was quantised, if that can be told."""
        return None

    def dequantised(self, matrices: Iterable[Array]) -> Runner:
        """Load it with its rounding undone, by the reference's matrices. Raises UnknownScheme."""
        raise UnknownScheme(f"it is a file of {self.runtime}")


class Decoder(Protocol):
    """The files of an export that generates text."""

    @property
    def library(self) -> str:
        """The Python distribution that runs them."""

    def load(self) -> Generator:
        """Load them in process, or raise LoadRefused."""

    def stage_files(self) -> list[str]:
        """Name the file of each stage that the decoder was cut into."""

    def boundaries(self) -> list[str]:
        """Name the tensor that each stage but the last gives."""

    def run_stage(self, number: int, known: Arrays, prompt_length: int) -> Array:
        """Return what a stage, counted from 0, gives for the prompt and the tokens in `known`."""


@dataclass(frozen=True)
class Declaration:
    """What a config in the repository says that the server will report."""

    signature: Signature
    stage_boundaries: tuple[str, ...]


class ModelFiles(Protocol):
    """The version on trial, where its repository is at hand."""

    @property
    def version(self) -> int | None:
        """The version that should answer."""

    @property
    def are_served(self) -> bool:
        """Whether the server reads these very files. One behind a URL may hold others."""

    @property
    def hashes(self) -> Mapping[str, str] | None:
        """Each file's hash, as the manifest records it. None if we did not export the version."""

    def altered(self) -> list[str]:
        """Describe each file that does not have its recorded hash."""

    def declaration(self) -> Declaration | None:
        """Return what the config declares, if that leaves nothing for the server to complete."""

    def certain_signature(self) -> Signature | None:
        """Return the signature that the server is sure to report, as for one graph of ours."""

    def asks_for_batching(self) -> bool:
        """Say whether the config, as it is written, gives a batch size."""

    def lint_error(self) -> Diagnosis | None:
        """Return the first thing in a config for which the server would refuse the model."""

    def artifacts(self, version: int | None) -> list[Artifact]:
        """Return every file that this version of the model, or one of its steps, may be running."""

    def has_scripts(self) -> bool:
        """Say whether a script that we did not write has a part in the model's answers."""

    def constants(self) -> list[Constant]:
        """Return the numbers and strings in such scripts, in their settings and in the graphs."""

    def decoder(self) -> Decoder | None:
        """Return the version's files, if it is an export of ours that generates text."""
