"""Test items that need no test code: one for each check of each model, and its benchmark."""

from collections.abc import Iterator
from typing import Any

import pytest

from tritonproof import registry
from tritonproof.core.check_names import CHECKS_GROUP, CheckName
from tritonproof.pytest_plugin.failures import plainly
from tritonproof.pytest_plugin.state import STATE
from tritonproof.reports.report import (
    BENCHMARK_ONLY,
    Report,
    failure_text,
)

BENCHMARK, VERDICT = "benchmark", "verdict"
ALL_CHECKS = (*map(str, CheckName), *registry.registered(CHECKS_GROUP, {}), VERDICT)


class ModelItems(pytest.Collector):
    """Collects the ready-made items of one model, and unloads it after the last."""

    def __init__(self, *, checks: tuple[str, ...], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._checks = checks

    def collect(self) -> Iterator[pytest.Item]:
        for check in self._checks:
            yield CheckItem.from_parent(self, name=check, model=self.name)

    def teardown(self) -> None:
        state = self.config.stash[STATE]
        if "deployment" in vars(state):
            state.deployment.release(self.name)


class CheckItem(pytest.Item):
    """Shows one check of the model's shared report as a test."""

    def __init__(self, *, model: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.model = model
        self.add_marker("triton")

    def runtest(self) -> None:
        state = self.config.stash[STATE]
        if state.settings.benchmark_only and self.name != BENCHMARK:
            pytest.skip(BENCHMARK_ONLY)
        with plainly():
            served = state.serve(self.model)
        report = served.benchmark() if self.name == BENCHMARK else served.validate()
        if self._has_failed(report):
            pytest.fail(failure_text(report), pytrace=False)

    def _has_failed(self, report: Report) -> bool:
        if self.name in (BENCHMARK, VERDICT):
            return report.exit_code != 0
        check = next((check for check in report.checks if check["name"] == self.name), None)
        if check is None:
            pytest.skip("an earlier check failed" if report.diagnosis else "it does not apply")
        if check["status"] == "skipped":
            pytest.skip(check["detail"])
        return check["status"] != "pass"

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"{self.model}: {self.name}"
