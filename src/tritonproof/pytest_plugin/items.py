"""Test items that need no test code: one for each check of each model, and its benchmark."""

from collections.abc import Iterator
from typing import Any

import pytest

from tritonproof import registry
from tritonproof.core.check_names import CHECKS_GROUP, CheckName
from tritonproof.errors import TritonproofError
from tritonproof.pytest_plugin.failures import plainly
from tritonproof.pytest_plugin.state import STATE
from tritonproof.reports.report import (
    BENCHMARK_ONLY,
    Report,
    failure_text,
)
from tritonproof.spec import Spec

BENCHMARK, VERDICT = "benchmark", "verdict"
COVERED = "covered"
_REPORTED_IF_WRONG = (CheckName.SIGNATURE, CheckName.DECLARATIONS)


def checks_of(name: str, spec: Spec) -> tuple[str, ...]:
    """Name the items of a model. The last fails for any check that has no item of its own."""
    from tritonproof.workflows.applicable import applicable_checks

    own = map(str, applicable_checks(name, spec))
    return (*own, *registry.registered(CHECKS_GROUP, {}), VERDICT)


class ModelItems(pytest.Collector):
    """Collects the ready-made items of one model, and unloads it after the last."""

    def __init__(self, *, checks: tuple[str, ...], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._checks = checks

    def collect(self) -> Iterator[pytest.Item]:
        for check in self._checks:
            kind = UncoveredItem if check == COVERED else CheckItem
            yield kind.from_parent(self, name=check, model=self.name)

    def teardown(self) -> None:
        state = self.config.stash[STATE]
        if "deployment" in vars(state) and COVERED not in self._checks:
            state.deployment.release(self.name)


class CheckItem(pytest.Item):
    """Shows one check of the model's shared report as a test."""

    def __init__(self, *, model: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.model = model
        self.add_marker("triton")

    def setup(self) -> None:
        """A run that gave no verdict is an error of one item, and the others are skipped."""
        state = self.config.stash[STATE]
        if state.settings.benchmark_only and self.name != BENCHMARK:
            pytest.skip(BENCHMARK_ONLY)
        try:
            state.deployment.serve(self.model)
            if self.name != BENCHMARK:
                state.deployment.validate(self.model, {})
        except TritonproofError as error:
            if not state.is_first_error_of(self.model):
                pytest.skip("it could not be run, as another item says")
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def runtest(self) -> None:
        with plainly():
            served = self.config.stash[STATE].serve(self.model)
        report = served.benchmark() if self.name == BENCHMARK else served.validate()
        if self._has_failed(report):
            pytest.fail(failure_text(report), pytrace=False)

    def _has_failed(self, report: Report) -> bool:
        if self.name in (BENCHMARK, VERDICT):
            return report.exit_code != 0
        check = next((check for check in report.checks if check["name"] == self.name), None)
        if check is None and self.name in _REPORTED_IF_WRONG and report.examples:
            return False
        if check is None:
            pytest.skip("an earlier check failed" if report.diagnosis else "it does not apply")
        if check["status"] == "skipped":
            pytest.skip(check["detail"])
        return check["status"] != "pass"

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"{self.model}: {self.name}"


class UncoveredItem(CheckItem):
    """Fails for a model of the repository that the suite neither lists nor excuses."""

    def setup(self) -> None:
        """Nothing is served."""

    def runtest(self) -> None:
        pytest.fail(
            f"No spec covers '{self.model}'. List it under the suite's 'models', or give the "
            "reason why not under 'excused'.",
            pytrace=False,
        )
