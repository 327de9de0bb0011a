"""The configs that a search may try, as changes to the one that is being served."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tritonproof.decoding.settings import DEFAULTS_PARAMETER
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder, step_key
from tritonproof.model_repository.onnx_graph import uses_onnx
from tritonproof.spec.loading import merged
from tritonproof.triton.model import ensemble_steps

_THREADS = "intra_op_thread_count"
_DELAY = "max_queue_delay_microseconds"
# The delays that are tried, as shares of the latency bound.
_DELAY_SHARES = (0.02, 0.1)
_GPU_INSTANCES = (1, 2, 4)


@dataclass(frozen=True)
class CandidateConfig:
    """A precision, and what changes in the config of each step. A single model has one step."""

    precision: str | None
    changes: Mapping[str, configs.Config] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.precision, json.dumps(self.changes, sort_keys=True)))


@dataclass(frozen=True)
class TunableModel:
    """A model that computes: the one that is tuned, or one in its ensemble."""

    config: configs.Config
    # Whether its backend takes a number of threads.
    takes_threads: bool

    def changed(self, changes: configs.Config) -> configs.Config:
        """Return its config with these changes."""
        return configs.changed(self.config, changes)

    @property
    def can_merge(self) -> bool:
        return bool(self.config.get("max_batch_size")) and "sequence_batching" not in self.config


@dataclass(frozen=True)
class Space:
    """Offers, for one setting of one step at a time, its other values in rising order."""

    steps: Mapping[str, TunableModel]
    precisions: tuple[str | None, ...]
    cores: int
    bound_ms: float
    # The most rows that can be waiting at once, and so the largest batch that can form.
    most_rows: int

    @classmethod
    def steps_of(cls, folder: ModelFolder, fixed: Collection[str] = ()) -> dict[str, TunableModel]:
        """Return the steps by their keys in `triton_config`, those with a graph first.

        The models that are named in `fixed` are left as they are.
        """
        steps = {}
        for member, version in members(folder, folder.current_version()):
            config = member.config()
            is_onnx = uses_onnx(config, member.version_path(version or 0))
            if not ensemble_steps(config) and member.name not in fixed:
                key = "" if member == folder else step_key(member.name)
                steps[key] = TunableModel(
                    config, is_onnx or DEFAULTS_PARAMETER in config.get("parameters", {})
                )
        return dict(sorted(steps.items(), key=lambda item: not item[1].takes_threads))

    @property
    def current(self) -> CandidateConfig:
        """The candidate that changes nothing."""
        return CandidateConfig(self.precisions[0])

    def settings(self) -> Iterator[tuple[str, str]]:
        """Yield each step with each of its settings, the most telling first."""
        yield "", "precision"
        for key in self.steps:
            for setting in self._values_by_setting():
                yield key, setting

    def variations(
        self, candidate: CandidateConfig, key: str, setting: str
    ) -> list[CandidateConfig]:
        """Return the candidates that differ from this one in that setting alone."""
        if setting == "precision":
            found = [replace(candidate, precision=each) for each in self.precisions]
        else:
            now = self.steps[key].changed(candidate.changes.get(key, {}))
            values = self._values_by_setting()[setting](self.steps[key], now)
            found = [self._with(candidate, key, change) for change in values]
        return [each for each in dict.fromkeys(found) if each != candidate]

    def merges(self, candidate: CandidateConfig) -> bool:
        """Say whether any step may put the rows of several requests in one batch."""
        return any(
            _merges(step.changed(candidate.changes.get(key, {})))
            for key, step in self.steps.items()
        )

    def starts_merging(self, candidate: CandidateConfig) -> bool:
        """Say whether any step merges requests that does not in the current config."""
        return any(
            _merges(self.steps[key].changed(changes)) and not _merges(self.steps[key].config)
            for key, changes in candidate.changes.items()
        )

    def unmerged(self, candidate: CandidateConfig) -> CandidateConfig:
        """Return the candidate with merging turned off in every step."""
        for key, step in self.steps.items():
            if _merges(step.changed(candidate.changes.get(key, {}))):
                candidate = self._with(candidate, key, {"dynamic_batching": None})
        return candidate

    def triton_config(self, candidate: CandidateConfig, stored: configs.Config) -> configs.Config:
        """Return what to put under `triton_config`, given what the spec had there."""
        own = candidate.changes
        if "" in self.steps:
            return merged(stored, own.get("", {}))
        return merged(stored, {configs.STEPS: own} if own else {})

    def _with(
        self, candidate: CandidateConfig, key: str, change: configs.Config
    ) -> CandidateConfig:
        """Keep only what differs from the current config, so equal configs are one candidate."""
        step = self.steps[key]
        own = {**candidate.changes.get(key, {}), **change}
        current = step.changed({})
        own = {name: value for name, value in own.items() if step.changed({name: value}) != current}
        changes = {name: each for name, each in {**candidate.changes, key: own}.items() if each}
        return replace(candidate, changes=changes)

    def _values_by_setting(self) -> dict[str, Callable[..., Iterator[configs.Config]]]:
        return {
            "merging": self._merging,
            "limit": self._limit,
            "instances": self._instances,
            "delay": self._delay,
        }

    def _merging(self, step: TunableModel, now: configs.Config) -> Iterator[configs.Config]:
        if step.can_merge and "dynamic_batching" in now:
            yield {"dynamic_batching": None}
        elif step.can_merge:
            # A limit of one request leaves nothing to merge.
            limit = max(now["max_batch_size"], min(self.most_rows, configs.DEFAULT_MAX_BATCH_SIZE))
            yield {"dynamic_batching": {}, "max_batch_size": limit}

    def _limit(self, step: TunableModel, now: configs.Config) -> Iterator[configs.Config]:
        """No limit is lowered, since existing clients may be sending that many rows."""
        limit = step.config.get("max_batch_size", 0)
        while step.can_merge and "dynamic_batching" in now and limit < self.most_rows:
            limit = max(2 * limit, 8)
            if limit > now["max_batch_size"]:
                yield {"max_batch_size": limit}

    def _delay(self, step: TunableModel, now: configs.Config) -> Iterator[configs.Config]:
        if not _merges(now):
            return
        has_delay = _DELAY in step.config.get("dynamic_batching", {})
        for share in (0, *_DELAY_SHARES):
            delay = round(1000 * self.bound_ms * share)
            # Stating Triton's default of 0 would make a second candidate of the same config.
            yield {"dynamic_batching": {_DELAY: delay} if delay or has_delay else {}}

    def _instances(self, step: TunableModel, now: configs.Config) -> Iterator[configs.Config]:
        groups = step.config.get("instance_group") or [{}]
        on_gpu = any(group.get("kind") == "KIND_GPU" or group.get("gpus") for group in groups)
        on_cpu = {min(2**power, self.cores) for power in range(self.cores.bit_length() + 1)}
        counts = _GPU_INSTANCES if on_gpu else sorted(on_cpu)
        for count in counts:
            change: configs.Config = {
                "instance_group": [each | {"count": count} for each in groups]
            }
            if on_gpu or not step.takes_threads:
                yield change
                continue
            thread_counts = [self.cores // count]
            if count == 1 and self.cores > 1:
                # A small model gains nothing from threads, and the server needs a core too.
                thread_counts.append(1)
            states_threads = _THREADS in step.config.get("parameters", {})
            for threads in thread_counts:
                is_default = threads == self.cores and not states_threads
                value = {_THREADS: {"string_value": str(threads)}}
                yield change | {"parameters": {} if is_default else value}


def _merges(config: configs.Config) -> bool:
    return "dynamic_batching" in config and config.get("max_batch_size", 0) > 1
