"""What Triton's core demands of a config's dynamic batcher and sequence batcher."""

from collections.abc import Iterator
from pathlib import Path

from tritonproof.model_repository.config import Config
from tritonproof.model_repository.lint_config import data_file_conflicts
from tritonproof.triton.config_fields import (
    FLAG_FIELDS,
    SEQUENCE_ID,
    Conflict,
    Control,
    Fields,
    controls_of,
    crossed_states,
    dims_of,
    fits,
    parameters_of,
    states_of,
    type_of,
)

_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "STRING")


def scheduling_conflicts(config: Config, model: Path) -> Iterator[Conflict]:
    """Check a config's scheduler. Triton does so before any backend has completed the config."""
    dynamic = config.get("dynamic_batching", {})
    sequence = config.get("sequence_batching", {})
    for size in (dynamic or sequence.get("oldest", {})).get("preferred_batch_size", []):
        if size <= 0:
            yield Conflict("a preferred_batch_size is not positive", "Remove it")
        elif size > config.get("max_batch_size", 0):
            yield Conflict("a preferred_batch_size is above max_batch_size", "Lower it")
    yield from _priority_conflicts(dynamic)
    decoupled = config.get("model_transaction_policy", {}).get("decoupled")
    cached = config.get("response_cache", {}).get("enable")
    if cached and (decoupled or "sequence_batching" in config):
        problem = "the response_cache cannot serve a decoupled model or sequences"
        yield Conflict(problem, "Turn it off")
    if "sequence_batching" in config:
        yield from _sequence_conflicts(config, model)


def _priority_conflicts(batcher: Fields) -> Iterator[Conflict]:
    levels = int(batcher.get("priority_levels", 0))
    policies = batcher.get("priority_queue_policy", {})
    used = [("default_priority_level", batcher.get("default_priority_level", 0))]
    used += [("priority_queue_policy", level) for level in policies]
    for field, level in used:
        if levels and not 1 <= int(level) <= levels:
            yield Conflict(
                f"{field} names level {level}, and priority_levels is {levels}",
                f"Use a level from 1 to {levels}",
            )
    delays = any(
        policy.get("timeout_action") == "DELAY" and "default_timeout_microseconds" in policy
        for policy in (batcher.get("default_queue_policy", {}), *policies.values())
    )
    if batcher.get("preserve_ordering") and (levels > 1 or delays):
        yield Conflict(
            "preserve_ordering rules out several priority_levels, and the timeout_action DELAY",
            "Remove one or the other",
        )


def _sequence_conflicts(config: Config, model: Path) -> Iterator[Conflict]:
    batcher = config["sequence_batching"]
    if not 0 <= float(batcher.get("direct", {}).get("minimum_slot_utilization", 0)) <= 1:
        yield Conflict("minimum_slot_utilization is out of range", "Use a share from 0 to 1")
    if "TRITON_BATCH_STRATEGY_PATH" in parameters_of(config):
        problem = "the parameter 'TRITON_BATCH_STRATEGY_PATH' does not go with sequence_batching"
        yield Conflict(problem, "Remove it")
    names = [tensor.get("name", "") for tensor in batcher.get("control_input", [])]
    if "" in names or len(set(names)) < len(names):
        yield Conflict("a control_input has no name of its own", "Give each one its own name")
    controls = controls_of(config)
    kinds = [control.kind for control in controls]
    for kind in sorted({kind for kind in kinds if kinds.count(kind) > 1}):
        yield Conflict(f"two controls are of the kind {kind}", "Keep one")
    for control in controls:
        yield from _control_conflicts(control)
    for state in states_of(config):
        yield from _state_conflicts(state, model, "CONTROL_SEQUENCE_START" in kinds)
    started = [state.get("input_name") for state in states_of(config) if "initial_state" in state]
    for name in sorted({name or "" for name in started if started.count(name) > 1}):
        yield Conflict(f"the state '{name}' is listed twice", "Keep one")
    yield from crossed_states(config)


def _control_conflicts(control: Control) -> Iterator[Conflict]:
    what = f"the sequence control '{control.name}'"
    lengths = [len(control.fields[field]) for field in FLAG_FIELDS if field in control.fields]
    if control.kind != SEQUENCE_ID:
        if lengths != [2]:
            problem = f"{what} needs one pair of values, for false and for true"
            yield Conflict(problem, f"Give two values in one of {', '.join(FLAG_FIELDS)}")
    elif lengths or control.data_type not in _ID_TYPES:
        yield Conflict(
            f"{what} carries the sequence's id, so it takes a data_type and no values",
            f"Give it only one of the types {', '.join(_ID_TYPES)}",
        )


def _state_conflicts(state: Fields, model: Path, knows_start: bool) -> Iterator[Conflict]:
    name = state.get("input_name", "")
    initials = state.get("initial_state", [])
    if len(initials) > 1:
        yield Conflict(f"the state '{name}' has more than one initial_state", "Keep one")
    if not initials and not knows_start:
        yield Conflict(
            f"the state '{name}' starts as whatever is in memory, and no control tells the model",
            "Add an initial_state, or a CONTROL_SEQUENCE_START",
            "warning",
        )
    for initial in initials:
        what = f"the initial_state of '{name}'"
        dims = dims_of(initial)
        if not initial.get("name"):
            yield Conflict(f"{what} has no name", "Give it any name")
        if type_of(initial) != type_of(state) or -1 in dims or not fits(dims, dims_of(state)):
            yield Conflict(
                f"{what} is {type_of(initial)} {dims}, "
                f"and the state {type_of(state)} {dims_of(state)}",
                "Give it the state's type and dims, with a size in place of each -1",
            )
        if "data_file" in initial:
            yield from data_file_conflicts(model, f"initial_state/{initial['data_file']}", initial)
        elif "zero_data" not in initial:
            yield Conflict(f"{what} has no data", "Set `zero_data: true`, or name a data_file")
