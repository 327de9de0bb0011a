"""The embedded server and lint, held against what NVIDIA's own ONNX Runtime backend did."""

import pytest

from tests.support.native_cases import deploy_case, observe_all, read_cases
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint


@pytest.fixture
def cases(public_data, root):
    table = read_cases(public_data)
    assert len(table) >= 84
    for case in table:
        deploy_case(root, case)
    return table


def test_lint_has_an_error_exactly_where_the_native_backend_refused(cases, root):
    def loads(name):
        return all(finding.severity != "error" for finding in lint(ModelFolder(root, name)))

    assert {c["name"]: loads(c["name"]) for c in cases} == {
        c["name"]: c["native"]["loads"] for c in cases
    }


@pytest.mark.big
def test_embedded_server_loads_and_answers_as_the_native_backend_did(cases, root):
    found = observe_all(root, [(case, case["native"]) for case in cases])
    assert found == {case["name"]: case["native"] for case in cases}
