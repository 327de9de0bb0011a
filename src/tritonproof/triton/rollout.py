"""Notice that a server which someone else runs has changed a model during a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tritonproof.errors import RequestFailed, ServerError, TritonproofError
from tritonproof.triton.client import Client, Json
from tritonproof.triton.model import ensemble_steps, step_model

# Behind a load balancer, one lookup may reach a replica that the rollout has not.
_LOOKUPS = 4
# These may rightly differ among replicas, and say nothing of what a version computes.
_IGNORED_FIELDS = ("instance_group", "version_policy")

# For a model and each of its steps, by name and requested version: what answers, and its config.
_State = dict[tuple[str, str], tuple[int, Json]]


class RolloutWatch:
    """This remembers the versions and configs behind a model, those of an ensemble's steps too."""

    def __init__(self, client: Client, name: str, version: int | None) -> None:
        self._client = client
        self._model = (name, str(version or ""))
        self._at_start = self._look_up()

    def require_unchanged(self, lookups: int = _LOOKUPS) -> None:
        """Raise ServerError if the server no longer serves what it did at the start."""
        for _ in range(lookups):
            try:
                now = self._look_up()
            except ServerError:
                # A server that has gone away is another matter, which a request will report.
                return
            if change := next(self._changes(now), None):
                raise ServerError(
                    f"A rollout changed the model at {self._client.endpoint.url} during the run: "
                    f"{change}. That says nothing about the model. Run again once it has finished."
                )

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Put the error for a rollout in the place of whatever the block concluded or raised."""
        try:
            yield
        except TritonproofError:
            self.require_unchanged()
            raise
        self.require_unchanged()

    def _changes(self, now: _State) -> Iterator[str]:
        for key, (version, config) in self._at_start.items():
            name = key[0]
            if key not in now:
                yield f"version {version} of '{name}' is no longer served"
            elif now[key][0] != version:
                yield f"'{name}' went from version {version} to {now[key][0]}"
            elif now[key][1] != config:
                yield f"'{name}' has another config"

    def _look_up(self) -> _State:
        state: _State = {}
        pending = [self._model]
        while pending:
            key = pending.pop()
            # The model may be absent, and a gateway may hide an ensemble's steps.
            with suppress(RequestFailed):
                config = self._client.model_config(*key)
                versions = self._client.model_metadata(*key).get("versions", [])
                kept = {field: v for field, v in config.items() if field not in _IGNORED_FIELDS}
                state[key] = (int(key[1] or max(map(int, versions), default=1)), kept)
                steps = (step_model(step) for step in ensemble_steps(config))
                pending += [step for step in steps if step not in state]
        return state
