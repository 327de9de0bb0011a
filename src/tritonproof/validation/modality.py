"""What differs between models that give tensors and models that generate text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tritonproof.core.deployment import Connection, Deployment, OpenDeployment
from tritonproof.core.results import Diagnosis, Json
from tritonproof.core.rounds import Sender
from tritonproof.errors import SignatureMismatch
from tritonproof.tasks.base import Example
from tritonproof.tasks.codec import Prediction
from tritonproof.validation import golden
from tritonproof.validation.checks import Check
from tritonproof.validation.request_log import RequestLog
from tritonproof.validation.run import Run
from tritonproof.validation.saved_case import SavedCase
from tritonproof.validation.session import Session


class Modality(ABC):
    """The probes, comparison and diagnosis of one run. Its replicas share what it has prepared.

    Each subclass has its own types of connection, client and session, which it gets back as `Any`.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    def report_keys(self) -> Mapping[str, Json]:
        """Return the keys of the report that say how both sides were run."""
        return {}

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Do work that needs no server, while that loads. Failures will show again later."""

    def run_reference_first(self, open_deployment: OpenDeployment) -> None:  # noqa: B027
        """Do the reference's work before the server starts, where that can be done."""

    @abstractmethod
    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        """Return the reference's own predictions, with no server and no cache."""

    @abstractmethod
    def connect(self, deployment: Deployment) -> Connection:
        """Connect to a model that has loaded."""

    def client_for(self, connection: Any) -> Sender:
        """Return what speaks to the model in the task's terms. Raises SignatureMismatch."""
        return connection

    @abstractmethod
    def open_session(self, deployment: Deployment, client: Any) -> Session:
        """Measure the reference's tolerances. Raises SignatureMismatch or ReferenceFailed."""

    @abstractmethod
    def checks(self, session: Any) -> Sequence[Check]:
        """Return the checks of a full validation. One whose needs are not offered is left out."""

    def last_checks(self, session: Any) -> Sequence[Check]:
        """Return the checks that sum up what any others have met, as a benchmark's too."""
        return ()

    @abstractmethod
    def investigate(self, session: Any, log: RequestLog) -> tuple[Diagnosis, SavedCase]:
        """Explain the log's failure, and return a small case that shows it."""

    @abstractmethod
    def golden_answer(self, client: Any, example: Example, tie: float) -> golden.Answer:
        """Return what the model gives for one example. Scores within `tie` are near-ties."""

    def implied_precision(self, client: Any) -> str:
        """Return the precision that the types of the model's outputs imply."""
        return "fp32"

    def explain_signature(self, error: SignatureMismatch, connection: Any) -> Diagnosis:
        """Name the stage that gave the model a signature that does not fit the task."""
        return Diagnosis(error.stage, "That is the signature that the server reports.")
