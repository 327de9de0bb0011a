"""Copy a model, with its steps and with changed configs, into a repository that nobody serves."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from tritonproof.files import link_or_copy
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import members, needed_paths
from tritonproof.model_repository.layout import ModelFolder, step_key
from tritonproof.model_repository.manifest import MANIFEST_NAME
from tritonproof.triton.model import ensemble_steps

Changes = Mapping[str, configs.Config]
CopyFile = Callable[[Path, Path], object]


def copy_served(source: ModelFolder, root: Path, copy_file: CopyFile = link_or_copy) -> ModelFolder:
    """Put all that the served version needs into `root`, under the same names."""
    for path in needed_paths(source):
        _link(path, root / path.relative_to(source.root), copy_file)
    return ModelFolder(root, source.name)


def changed_configs(source: ModelFolder, changes: Changes) -> dict[str, configs.Config]:
    """Return the config of the model and of each of its steps by name, with the changes made."""
    return {
        member.name: configs.changed(
            member.config(), changes.get("" if member == source else step_key(member.name), {})
        )
        for member, _ in members(source, source.current_version())
    }


def copy_changed(
    source: ModelFolder, root: Path, changes: Changes, rename: Callable[[str], str] = str
) -> ModelFolder:
    """Link the model and its steps into `root` with changed configs, perhaps under other names."""
    own = changed_configs(source, changes)
    for name, config in own.items():
        for step in ensemble_steps(config):
            step["model_name"] = rename(step["model_name"])
        copy = ModelFolder(root, rename(name))
        _link(source.root / name, copy.path)
        _rewrite(copy.path / configs.CONFIG_NAME, configs.render(config | {"name": copy.name}))
    folder = ModelFolder(root, rename(source.name))
    version = folder.current_version()
    if version and (manifest := folder.readable_manifest(version)):
        stages = {rename(n): configs.read_text(root / rename(n)) for n in manifest.stages}
        update = {"config": configs.read_text(folder.path), "stages": stages}
        text = manifest.model_copy(update=update).to_json()
        _rewrite(folder.version_path(version) / MANIFEST_NAME, text)
    return folder


def _link(source: Path, target: Path, copy_file: CopyFile = link_or_copy) -> None:
    def link_file(old: str | Path, new: str | Path) -> None:
        Path(new).unlink(missing_ok=True)
        copy_file(Path(old).resolve(), Path(new))

    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=link_file, dirs_exist_ok=True)
    else:
        link_file(source, target)


def _rewrite(path: Path, text: str) -> None:
    # The file is a hard link to another copy's, which writing in place would change.
    path.unlink(missing_ok=True)
    path.write_text(text, encoding="utf-8")
