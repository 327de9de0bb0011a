"""Declare the plugin's flags and ini keys, and resolve them into one frozen object."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

PLAIN_FLAG = "--benchmark-only"


class _OneUrl(argparse.Action):
    """This stores a URL, and refuses a second one, since a session has only one server."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest, None) not in (None, values):
            raise pytest.UsageError(
                "--triton-url was given more than one URL, and a session has only one server. "
                "Run pytest once for each, or give them all to `tritonproof validate`."
            )
        setattr(namespace, self.dest, values)


def add_options(parser: pytest.Parser) -> None:
    """Add the plugin's flags and ini keys to pytest."""
    group = parser.getgroup("tritonproof", "models served on Triton")
    lists = {
        "spec": ("FILE", "A spec, or a suite of them."),
        "model": ("NAME", "Only the model of this name."),
        "tag": ("TAG", "Only the models with this tag."),
    }
    for name, (metavar, text) in lists.items():
        group.addoption(
            f"--triton-{name}", action="append", metavar=metavar, help=f"{text} Repeatable."
        )
    group.addoption(
        "--triton-repository",
        dest="triton_repository",
        metavar="PLACE",
        help="The model repository: a folder, or s3://bucket/prefix.",
    )
    group.addoption(
        "--triton-grpc-port", dest="triton_grpc_port", metavar="PORT", help="Default: a free one."
    )
    group.addoption(
        "--triton-url",
        action=_OneUrl,
        metavar="URL",
        help="An existing server. Nothing is exported.",
    )
    group.addoption("--triton-report-dir", metavar="DIR", help="Gets a folder for each model.")
    group.addoption("--triton-update-golden", action="store_true", help="Record golden files.")
    group.addoption("--triton-checks", action="store_true", help="Add the ready-made checks.")
    group.addoption(
        "--triton-benchmark-only",
        dest="triton_benchmark_only",
        action="store_true",
        help="Measure; compare nothing.",
    )
    parser.addini("triton_specs", "Specs or suites, if no --triton-spec is given.", type="paths")
    parser.addini("triton_repository", "The model repository.")
    parser.addini("triton_url", "An existing server.")
    parser.addini("triton_checks", "Add the ready-made checks.", type="bool")


def add_plain_flag(parser: pytest.Parser, arguments: list[str]) -> None:
    """Add `--benchmark-only`, but only if it was typed and no other plugin owns it."""
    if PLAIN_FLAG in arguments and parser.parse_known_and_unknown_args([PLAIN_FLAG])[1]:
        parser.getgroup("tritonproof").addoption(
            PLAIN_FLAG, action="store_true", dest="triton_benchmark_only", help="Measure only."
        )


@dataclass(frozen=True)
class PluginSettings:
    """The plugin's settings for one session."""

    specs: tuple[Path, ...]
    names: tuple[str, ...]
    tags: tuple[str, ...]
    # Keys of a spec, which override every model's own.
    overrides: dict[str, Any]
    report_dir: Path | None
    checks: bool
    benchmark_only: bool

    @classmethod
    def of(cls, config: pytest.Config) -> "PluginSettings":
        """Read the settings from pytest's config. A flag overrides the ini file."""
        option = config.option
        here = config.invocation_params.dir
        ini_folder = config.inipath.parent if config.inipath else config.rootpath
        repository = option.triton_repository or config.getini("triton_repository") or None
        # A URL is left as it is, for the spec to accept or refuse.
        if repository and "://" not in repository:
            repository = (here if option.triton_repository else ini_folder) / repository
        specs = [here / path for path in option.triton_spec or ()]
        return cls(
            tuple(dict.fromkeys(specs or config.getini("triton_specs"))),
            tuple(option.triton_model or ()),
            tuple(option.triton_tag or ()),
            {
                "repository": repository,
                "url": option.triton_url or config.getini("triton_url") or None,
                "update_golden": option.triton_update_golden or None,
                "server": {"grpc_port": option.triton_grpc_port},
            },
            here / option.triton_report_dir if option.triton_report_dir else None,
            option.triton_checks or config.getini("triton_checks"),
            option.triton_benchmark_only or getattr(option, "benchmark_only", False) is True,
        )
