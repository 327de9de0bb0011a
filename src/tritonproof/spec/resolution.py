"""Resolve a spec into the standard that a model is held to. Nothing else reads its precision."""

from dataclasses import replace

from tritonproof.core.standard import FULL_LOAD, GENTLE_LOAD, ProbeLimits, Standard
from tritonproof.spec.fields import Spec
from tritonproof.spec.limits import Limits
from tritonproof.spec.locations import is_url


def standard_of(spec: Spec) -> Standard:
    """Return the standard that a spec sets, once a manifest has filled in what it left out."""
    return Standard(
        declared_precision=spec.precision,
        tolerances=spec.tolerances,
        margin=spec.margin,
        limits=spec.limits.model_dump(mode="json", exclude_defaults=True),
        ignored=ignored_names(spec),
        ruled_out_padding=tuple(k for k in Limits().padding if k not in spec.limits.padding),
        load=_probe_limits(spec),
        seed=spec.seed,
        stop_early=spec.stop_early,
        exhaustive=spec.exhaustive,
        explore=spec.explore,
        accept_inconclusive=spec.accept_inconclusive,
        mistake=spec.mistake,
    )


def ignored_names(spec: Spec) -> frozenset[str]:
    """Return what the user has said need not be compared, in either of the two ways."""
    unread = (name for name, reading in spec.readings.items() if reading == "ignored")
    return frozenset([*spec.ignore, *unread])


def at_precision(spec: Spec, precision: str | None) -> Spec:
    """Return the spec at that one precision. With None, a manifest may still give one."""
    changed = spec.model_copy(update={"precision": precision})
    if precision is None:
        changed.model_fields_set.discard("precision")
    return changed


def wanted_precisions(spec: Spec) -> list[str]:
    """Return every precision that the spec names, those of its list first."""
    return list(dict.fromkeys(each for each in (*spec.precisions, spec.precision) if each))


def _probe_limits(spec: Spec) -> ProbeLimits:
    if spec.concurrency:
        return ProbeLimits(spec.concurrency, FULL_LOAD.tokens)
    if spec.urls:
        return GENTLE_LOAD
    if is_url(spec.model):
        # A server that is the reference gets the same requests, one at a time.
        return replace(FULL_LOAD, tokens=GENTLE_LOAD.tokens)
    return FULL_LOAD
