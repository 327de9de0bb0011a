"""Describe what `export --dry-run` would build: the stages, their weights, and a call's rows."""

from typing import Any

from tritonproof.exporters.pipeline import plan_for
from tritonproof.model_repository.config import DEFAULT_MAX_BATCH_SIZE
from tritonproof.spec import Spec
from tritonproof.spec.loading import derived_name
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks import open_task


def plan_export(spec: Spec) -> dict[str, Any]:
    """Return the plan of an export. It reads no weights, needs no SDK and writes nothing."""
    name = derived_name(spec)
    pipeline = spec.pipeline
    plan = plan_for(spec, open_task(spec), always=spec.format == "popef")
    return {
        "schema_version": 1,
        "name": name,
        "format": spec.format,
        "precision": standard_of(spec).precision().name,
        "stages": list(plan.stages()),
        "micro_batch": pipeline.micro_batch,
        "device_iterations": plan.device_iterations,
        "replication": pipeline.replication,
        "reserved_ipus": plan.reserved_ipus,
        "rows_per_call": plan.rows_per_call,
        "max_batch_size": plan.rows_per_call
        if spec.format == "popef"
        else spec.triton_config.get("max_batch_size", DEFAULT_MAX_BATCH_SIZE),
    }


def describe(plan: dict[str, Any]) -> str:
    """Return the plan as text for a terminal."""
    lines = [f"PLAN  {plan['name']} · {plan['format']}, {plan['precision']} · nothing was written"]
    lines += [
        f"Stage {s['stage']:<2} {s['bytes']:>15,} bytes  {s['holds']}" for s in plan["stages"]
    ]
    lines.append(
        f"On IPUs a call takes micro-batch {plan['micro_batch']} × {plan['device_iterations']} "
        f"device iterations × {plan['replication']} replicas = {plan['rows_per_call']} rows"
    )
    if len(plan["stages"]) * plan["replication"] != plan["reserved_ipus"]:
        lines.append(
            f"As PopEF it reserves {plan['reserved_ipus']} IPUs, and compiles only on them"
        )
    lines.append(f"A request holds up to {plan['max_batch_size']} rows")
    return "\n      ".join(lines)
