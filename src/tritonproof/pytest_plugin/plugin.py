"""The plugin's hooks. They do nothing unless a model is configured or a test uses our fixtures."""

from collections.abc import Generator
from typing import Any

import pytest

from tritonproof.pytest_plugin import options
from tritonproof.pytest_plugin.failures import as_usage_error, plainly
from tritonproof.pytest_plugin.fixtures import MODEL, SESSION
from tritonproof.pytest_plugin.state import FOLDER_KEY, STATE, State

pytest_plugins = ["tritonproof.pytest_plugin.fixtures"]


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the plugin's flags and ini keys."""
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Add `--benchmark-only` once the project's own conftest files have had their turn."""
    yield
    options.add_plain_flag(parser, args)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Register the marker, and read the configured specs so that a broken one stops the run."""
    config.addinivalue_line("markers", "triton(*specs, **options): the models for this test")
    state = config.stash[STATE] = State(config)
    if state.settings.specs:
        with as_usage_error():
            state.catalogue  # noqa: B018 (a broken spec stops the run before collection)
        # pytest-benchmark refuses its flag under xdist, where ours works.
        spread = getattr(config.option, "dist", "no") != "no" or hasattr(config, "workerinput")
        if state.settings.benchmark_only and spread:
            config.option.benchmark_only = False
            config.option.triton_benchmark_only = True


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Tell an xdist worker which folder the session's processes share."""
    node.workerinput[FOLDER_KEY] = str(node.config.stash[STATE].folder)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any) -> None:
    """Have the xdist controller keep the shared server alive until the session ends."""
    # A worker that replaces a crashed one may start after all the others have ended.
    state = node.config.stash[STATE]
    if state.folder.exists():
        state.hold_lease()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Run each test that needs a model once for every model of its marker, or of the session."""
    if MODEL not in metafunc.fixturenames:
        return
    state = metafunc.config.stash[STATE]
    marker = metafunc.definition.get_closest_marker("triton")
    with plainly():
        if marker and (marker.args or marker.kwargs):
            names = state.catalogue.from_marker(marker, metafunc.definition.path.parent)
        elif state.settings.specs:
            names = state.catalogue.configured
        else:
            return
    metafunc.parametrize(MODEL, names, indirect=True, scope="session")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Add the ready-made checks and benchmarks, and note which models the tests use."""
    state = session.config.stash[STATE]
    ours = [item for item in items if SESSION in getattr(item, "fixturenames", ())]
    settings = state.settings
    asked = settings.names or settings.tags or settings.checks
    asked = asked or session.config.option.triton_benchmark_only
    if not (ours or settings.specs or asked):
        return (yield)
    with as_usage_error():
        state.catalogue.require_selection(bool(asked))
    ready_made = _ready_made(session, state, has_tests=bool(ours))
    items += ready_made
    yield
    names = (item.callspec.params.get(MODEL) for item in items if hasattr(item, "callspec"))
    state.in_use = [name for name in dict.fromkeys(names) if isinstance(name, str)]
    # With -k, a model's tests could otherwise all skip while its benchmark is deselected.
    wanted = {f"triton::{name}::benchmark" for name in state.in_use}
    items += [item for item in ready_made if item.nodeid in wanted and item not in items]
    for item in (*ours, *ready_made):
        # pytest-benchmark skips every test that lacks its own fixture.
        item.own_markers[:] = [m for m in item.own_markers if not _is_benchmark_skip(m)]
    if set(items) & {*ours, *ready_made}:
        state.hold_lease()
    return None


def _ready_made(session: pytest.Session, state: State, has_tests: bool) -> list[pytest.Item]:
    from tritonproof.pytest_plugin.items import BENCHMARK, COVERED, ModelItems, checks_of

    settings = state.settings
    catalogue = state.catalogue
    wants_checks = settings.checks or (session.config.option.triton_spec and not has_tests)
    checks: dict[str, tuple[str, ...]] = dict.fromkeys(catalogue.selected, ())
    if wants_checks:
        with as_usage_error():
            shared = catalogue.shared_settings()
            checks = {name: checks_of(name, catalogue.in_session(name, shared)) for name in checks}
            if not settings.benchmark_only:
                checks |= dict.fromkeys(catalogue.uncovered(), (COVERED,))
    if settings.benchmark_only:
        checks = {name: (*own, BENCHMARK) for name, own in checks.items()}
    collectors = (
        ModelItems.from_parent(session, name=name, nodeid=f"triton::{name}", checks=own)
        for name, own in checks.items()
    )
    return [item for collector in collectors for item in session.genitems(collector)]


def _is_benchmark_skip(marker: pytest.Mark) -> bool:
    return marker.name == "skip" and options.PLAIN_FLAG in str(marker.kwargs.get("reason"))


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Give up this process's hold on the server."""
    session.config.stash[STATE].release()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(
    terminalreporter: Any, config: pytest.Config
) -> Generator[None, None, None]:
    """Print the performance table of each benchmark that the session ran."""
    yield
    state = config.stash[STATE]
    if reports := state.benchmarks():
        from tritonproof.reports import terminal

        title = "Triton performance"
        if state.settings.benchmark_only:
            title += " (benchmark-only: outputs were not compared)"
        terminalreporter.section(title)
        for report in reports:
            terminalreporter.line(terminal.render(report))


def pytest_unconfigure(config: pytest.Config) -> None:
    """Wait for the server to stop, and delete the session's folder."""
    if state := config.stash.get(STATE, None):
        state.release()
        state.clean_up()
