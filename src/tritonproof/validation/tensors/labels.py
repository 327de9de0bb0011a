"""Hold the names that a server gives for a classifier's classes to the model's own.

Triton takes those names from a label file, and gives them only to a request that uses its
classification extension. So a wrong file changes no tensor, and no other check can see it.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from tritonproof.core.check_names import CheckName
from tritonproof.core.results import CheckResult, Diagnosis
from tritonproof.errors import RequestFailed
from tritonproof.reports.wording import counted
from tritonproof.tasks.labels import Labels
from tritonproof.validation.checks import CheckContext
from tritonproof.validation.tensors.checks import TensorCheck

# Many label files start each line with the class's number, or with its WordNet id.
_LINE_PREFIX = re.compile(r"^n?\d+[\s:,.;]+")
_PLACEHOLDER = re.compile(r"(?:(?:label|class)[ _-]?)?(\d+)", re.IGNORECASE)
_OVERRIDE = "If they are meant, give them as 'id2label' under 'config_overrides' in the spec"


class LabelsCheck(TensorCheck):
    """Asks the server to name every class, and compares the names with `id2label`."""

    name = CheckName.LABELS
    needs = ("class-scores",)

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
            has_file = session.connection.config.has_label_file
            notes = (f"The label file is untested, since {reason}.",) if has_file else ()
            return CheckResult(self.name, "skipped", reason, notes=notes)
        return compare_names(names, [given.get(number, "") for number in range(len(names))])


def compare_names(own: Sequence[str], served: Sequence[str]) -> CheckResult:
    """Judge the server's name for each class, which is empty where it gave none.

    A name is wrong if it is missing or belongs to another class. One that the model has nowhere
    may be a synonym, so it fails nothing, but a file of mostly such names is inconclusive.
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
        return CheckResult(
            CheckName.LABELS, "skipped", reason, notes=(f"The label file is untested: {reason}.",)
        )
    unknown = [number for number in comparable if not meant[number]]
    right = len(comparable) - len(unknown)
    result = CheckResult(
        CheckName.LABELS, "pass", f"the model's own names for {right} of {len(own)} classes", right
    )
    if not unknown:
        return result
    doubt = (
        f"The label file has {counted(len(unknown), 'name')} that the model does not know: "
        f"{_contrast(unknown[0], own, served)}"
    )
    if len(unknown) > right:
        return replace(result, status="inconclusive", detail=f"{doubt}. {_OVERRIDE}")
    return replace(result, notes=(f"{doubt}.",))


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


def _contrast(number: int, own: Sequence[str], served: Sequence[str]) -> str:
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
