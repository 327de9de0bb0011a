"""Hold the names that a server gives for a classifier's classes to the model's own.

Triton takes those names from a label file, and gives them only to a request that uses its
classification extension. So a wrong file changes no tensor, and no other check can see it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tritonproof.core.as_deployed import AsDeployed
from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import TensorConnection
from tritonproof.core.reference import OpaqueReference
from tritonproof.core.results import CheckResult, Diagnosis, Unaccounted
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import counted
from tritonproof.tasks.labels import Labels
from tritonproof.tensors import Arrays
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.tensors.checks import TensorCheck

# Many label files start each line with the class's number, or with its WordNet id.
_LINE_PREFIX = re.compile(r"^n?\d+[\s:,.;]+")
_PLACEHOLDER = re.compile(r"(?:(?:label|class)[ _-]?)?(\d+)", re.IGNORECASE)
_Names = Sequence[str] | Mapping[int, str]
_OVERRIDE = "If they are meant, give them as 'id2label' under 'config_overrides' in the spec"


class LabelsCheck(TensorCheck):
    """Asks the server to name every class, and compares the names with `id2label`."""

    name = CheckName.LABELS
    needs = ("class-scores", "model-reference")

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        assert session.task.classes
        assert session.class_scores
        names = session.task.classes.names
        output = session.binding.outputs[session.class_scores].name
        request = session.binding.outgoing(session.plan.alone)
        try:
            given = session.connection.class_names(request, output)
        except RequestFailed as error:
            # Triton cannot classify FP16, for one. Then no client gets names, right or wrong.
            reason = f"the server does not name the classes of '{output}': {error}"
            return CheckResult(self.name, "skipped", reason)
        return compare_names(names, [given.get(number, "") for number in range(len(names))])


class OpaqueLabelsCheck(TensorCheck):
    """Holds the server's names for classes to those of a reference that is a server too."""

    name = CheckName.LABELS

    def applies(self, context: CheckContext) -> bool:
        other = context.run.reference.source.served_model()
        has_file = self.session.connection.config.has_label_file or (
            other and other.config.has_label_file
        )
        return bool(has_file) and not context.run.model_reference

    def run(self, context: CheckContext) -> CheckResult:
        session = self.session
        source = context.run.reference.source
        assert isinstance(source, OpaqueReference)
        other = source.served_model()
        if other is None and session.class_scores:
            return LabelsCheck(session).run(context)
        name_map = session.task.reference_names(context.run.name_map)
        deployed = AsDeployed(source, session.binding.signature, name_map)
        request = session.binding.outgoing(session.plan.alone)
        compared = 0
        for own, info in deployed.output_names(deployed.run_whole(request)).items():
            served = _names_from(session.connection, request, info.name)
            if other is None and served:
                reason = f"the reference has no names for the classes of '{info.name}'"
                return _in_doubt(CheckResult(self.name, "skipped", reason), reason)
            right = _names_from(other, deployed.own_inputs(request), own) if other else {}
            wrong = sorted(n for n in right if right[n] != served.get(n))
            if wrong:
                contrast = _contrast(wrong[0], right, defaultdict(str, served))
                problem = (
                    f"the label file is wrong for {len(wrong)} of {len(right)} classes: {contrast}"
                )
                diagnosis = Diagnosis("config", "The two servers' label files differ.")
                return CheckResult(self.name, "fail", problem, len(right), diagnosis=diagnosis)
            if served.keys() - right.keys():
                reason = f"the reference lacks names that '{info.name}' has for its classes"
                return _in_doubt(CheckResult(self.name, "skipped", reason), reason)
            compared += len(right)
        if not compared:
            return CheckResult(self.name, "skipped", "neither server names any class")
        return CheckResult(self.name, "pass", f"both name {compared} classes alike", compared)


def _names_from(connection: TensorConnection, request: Arrays, output: str) -> dict[int, str]:
    try:
        names = connection.class_names(request, output)
    except RequestFailed:
        return {}
    plain = {number: name.replace("\ufeff", "").strip() for number, name in names.items()}
    return {number: name for number, name in plain.items() if name}


def compare_names(own: Sequence[str], served: Sequence[str]) -> CheckResult:
    """Judge the server's name for each class, which is empty where it gave none.

    A name is wrong if it is missing or belongs to another class. One that the model has nowhere
    may be a synonym, so it fails nothing, and is left for the user to settle.
    """
    served = [name.replace("\ufeff", "").strip() for name in served]
    if not any(served):
        return CheckResult(CheckName.LABELS, "skipped", "the server has no names for the classes")
    meant = _classes_meant(own, served)
    wrong = [n for n, name in enumerate(served) if n not in meant[n] and (meant[n] or not name)]
    if wrong := [n for n in wrong if own[n].strip()]:
        share = f"at least {len(wrong)} of {len(own)} classes"
        problem = f"the label file is wrong for {share}: {_contrast(wrong[0], own, served)}"
        diagnosis = Diagnosis(
            "config", "The label file does not list the model's classes in order."
        )
        diagnosis = diagnosis.hinting(*_shift_hint(meant))
        return CheckResult(CheckName.LABELS, "fail", problem, len(own), diagnosis=diagnosis)

    comparable = [
        number
        for number, names in enumerate(zip(own, served, strict=True))
        if meant[number] or not any(_is_placeholder(name, number) for name in names)
    ]
    if not comparable:
        reason = "one side has only placeholders such as LABEL_0 for the classes' names"
        return _in_doubt(CheckResult(CheckName.LABELS, "skipped", reason), reason)
    unknown = [number for number in comparable if not meant[number]]
    right = len(comparable) - len(unknown)
    result = CheckResult(
        CheckName.LABELS, "pass", f"the model's own names for {right} of {len(own)} classes", right
    )
    if not unknown:
        return result
    doubt = (
        f"the label file has {counted(len(unknown), 'name')} that the model does not know: "
        f"{_contrast(unknown[0], own, served)}"
    )
    result = replace(result, status="pass" if right else "skipped")
    return _in_doubt(result, f"{doubt}. {_OVERRIDE}")


def _in_doubt(result: CheckResult, why: str) -> CheckResult:
    return replace(result, unaccounted=(Unaccounted(CheckName.LABELS, why),))


def _classes_meant(own: Sequence[str], served: Sequence[str]) -> list[set[int]]:
    """Return, for each served name, the model's classes that it may stand for."""
    labels = Labels(list(own))
    meant = [_spelt_out(name, labels) for name in served]
    for number, name in enumerate(served):
        # Some models tell classes apart by case alone, as those that read letters do.
        if name != own[number] and name in own and name.lower() == own[number].lower():
            meant[number] = {own.index(name)}
    # A likeness is weak evidence, so it cannot point at a class that is rightly named elsewhere.
    alike = [found or labels.abbreviated(name) for found, name in zip(meant, served, strict=True)]
    in_place = {number for number, found in enumerate(alike) if number in found}
    return [meant[n] or alike[n] - (in_place - {n}) for n in range(len(served))]


def _spelt_out(name: str, labels: Labels) -> set[int]:
    plain = _LINE_PREFIX.sub("", name).strip("\"', ")
    by_synonym = (labels.named(part) for part in plain.split(",") if part.strip())
    return labels.named(name) or labels.named(plain) or set().union(*by_synonym)


def _is_placeholder(name: str, number: int) -> bool:
    match = _PLACEHOLDER.fullmatch(name)
    return int(match[1]) == number if match else not name.strip()


def _contrast(number: int, own: _Names, served: _Names) -> str:
    given = (
        f"is served as {served[number]!r:.60}" if served[number] else "has no name on the server"
    )
    return f"class {number}, {own[number]!r:.60}, {given}"


def _shift_hint(meant: Sequence[set[int]]) -> list[str]:
    offsets = [{number - other for other in found} for number, found in enumerate(meant) if found]
    shared = set.intersection(*offsets) - {0} if offsets else set()
    if len(shared) != 1:
        return []
    [offset] = shared
    fault = "too many" if offset > 0 else "too few"
    return [
        f"Every name is shifted: the file has {counted(abs(offset), 'line')} {fault} at its top."
    ]
