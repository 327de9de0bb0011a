"""Add Graphcore's spellings of the options, for `-p tritonproof.pytest_plugin.graphcore`."""

import argparse

import pytest

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"'{text}' should be true or false")
    return _TRUTH[text.lower()]


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add each of Graphcore's options as another name for one of ours."""
    group = parser.getgroup("tritonproof")
    group.addoption("--model-repository", dest="triton_repository", help="--triton-repository")
    group.addoption("--grpc-port", dest="triton_grpc_port", help="--triton-grpc-port")
    group.addoption(
        "--benchmark_only",
        dest="triton_benchmark_only",
        type=_truth,
        default=False,
        metavar="true|false",
        help="--triton-benchmark-only",
    )
