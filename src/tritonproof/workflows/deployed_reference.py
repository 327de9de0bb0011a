"""Connect to a reference that is a deployment too: behind a URL, or in a model repository."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tritonproof.deployments import deployment_on
from tritonproof.errors import InputError, LoadRefused, NotServed
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.references.deployed import DeployedReference
from tritonproof.serving import openai
from tritonproof.serving.launchers import open_server
from tritonproof.serving.server import InferenceServer, attach
from tritonproof.spec import Spec
from tritonproof.spec.locations import is_url
from tritonproof.spec.servers import ConnectionSpec
from tritonproof.triton.rollout import RolloutWatch

FLAG_PREFIX = "reference-"
# KServe's own path, which is needed where a gateway puts a prefix before it.
_KSERVE_PATH = re.compile(r"(.*)/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/infer)?")
_OPENAI_PATH = re.compile(
    r"^https?://.+/v1(/(models/.+|(chat/)?completions|embeddings|rerank))?/?$"
)


def names_deployment(name: str, reference: str | None) -> bool:
    """Say whether a reference is a URL, or a folder of a model repository."""
    return bool(reference and (is_url(reference) or _in_repository(name, Path(reference))))


@contextmanager
def open_deployed(name: str, spec: Spec) -> Iterator[DeployedReference]:
    """Yield the deployment that the spec's `reference` names. By default its model is `name`."""
    reference = str(spec.reference)
    if found := None if is_url(reference) else _in_repository(name, Path(reference)):
        with _serving(*found, spec) as deployed:
            yield deployed
        return
    if _OPENAI_PATH.search(reference) and "/v2/models/" not in reference:
        with _behind_openai(reference, name, spec.reference_server, FLAG_PREFIX) as deployed:
            yield deployed
        return
    url, model, version = _url_parts(reference)
    with (
        attach(url, spec.reference_server, FLAG_PREFIX) as server,
        _watching(server, model or name, version, spec) as deployed,
    ):
        yield deployed


@contextmanager
def open_itself(name: str, spec: Spec, folder: ModelFolder | None) -> Iterator[DeployedReference]:
    """Yield the deployment under test as its own reference, so that it can be recorded alone."""
    with ExitStack() as stack:
        if spec.url and spec.server.protocol == "openai":
            yield stack.enter_context(_behind_openai(spec.url, name, spec.server))
        elif spec.url:
            server = stack.enter_context(attach(spec.url, spec.server))
            yield stack.enter_context(_watching(server, name, spec.model_version, spec))
        else:
            assert folder
            yield stack.enter_context(_serving(folder, spec.model_version, spec))


@contextmanager
def _behind_openai(
    url: str, name: str, settings: ConnectionSpec, flag_prefix: str = ""
) -> Iterator[DeployedReference]:
    """The URL may end in `/models/NAME`, where the model has another name there."""
    url, _, model = url.partition("/v1/models/")
    with openai.attach(url, settings, flag_prefix) as server:
        connection = deployment_on(server, unquote(model) or name, None).connect_tensors()
        yield DeployedReference(connection, server.url)


@contextmanager
def _watching(
    server: InferenceServer, name: str, version: int | None, spec: Spec
) -> Iterator[DeployedReference]:
    try:
        connection = deployment_on(server, name, version).connect_tensors(spec.concurrency)
    except NotServed as error:
        raise NotServed(error.problem, "Name the reference as URL/MODEL/VERSION.") from error
    with RolloutWatch(server.client, name, version).guarding():
        yield DeployedReference(connection, server.url)


@contextmanager
def _serving(folder: ModelFolder, version: int | None, spec: Spec) -> Iterator[DeployedReference]:
    if version:
        folder.require_version(version)
    # The ports that the spec may fix are those of the other server.
    settings = spec.server.model_copy(
        update={"grpc_port": None, "http_port": None, "also_load": ()}
    )
    with open_server(Spec(server=settings), folder.root) as server:
        deployment = deployment_on(server, folder.name, version)
        try:
            deployment.load()
        except LoadRefused as error:
            raise InputError(f"The reference {folder.path} does not load: {error}") from error
        yield DeployedReference(deployment.connect_tensors(), str(folder.root))


def _url_parts(reference: str) -> tuple[str, str | None, int | None]:
    """Split a reference into its server's URL, and the model and version that it names."""
    malformed = InputError(
        "Cannot read the reference's URL. Write it as grpc://host:8001/MODEL/VERSION, or behind a "
        "gateway as https://host/PREFIX/v2/models/MODEL. The model and version may be left out."
    )
    try:
        parts = urlsplit(reference)
    except ValueError:
        raise malformed from None
    path = parts.path.rstrip("/")
    if match := _KSERVE_PATH.fullmatch(path):
        prefix, model, version = match.groups()
    else:
        prefix, model, version, *rest = [*path.split("/"), None, None]
        if any(rest):
            raise malformed
    if version is not None and not (version.isdecimal() and int(version)):
        raise malformed
    url = parts._replace(path=prefix or "").geturl()
    return url, model and unquote(model), int(version) if version else None


def _in_repository(name: str, path: Path) -> tuple[ModelFolder, int | None] | None:
    """Return the model that a version's folder, a model's folder or a repository stands for."""
    path = path.absolute()
    is_version = path.name.isdecimal()
    # The files of transformers make it a checkpoint, unless it is a version beside a config.
    is_checkpoint = not path.is_dir() or any(path.glob("*config.json"))
    if is_checkpoint and not (is_version and (path.parent / "config.pbtxt").exists()):
        return None
    if is_version:
        return ModelFolder(path.parent.parent, path.parent.name), int(path.name)
    folder = next(filter(_is_model, (path, path / name)), None)
    return (ModelFolder(folder.parent, folder.name), None) if folder else None


def _is_model(path: Path) -> bool:
    entries = path.iterdir() if path.is_dir() else ()
    return any(each.name == "config.pbtxt" or each.name.isdecimal() for each in entries)
