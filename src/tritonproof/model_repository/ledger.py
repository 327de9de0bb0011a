"""The record of the version numbers that a model has used."""

from pydantic import BaseModel, ValidationError

from tritonproof.errors import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.origins import shown


class Ledger(BaseModel):
    """The version numbers that a model has used.

    It lies beside the model's folder, so that numbers stay used when versions are deleted.
    """

    format_version: int = 1
    # Every number that a publish has taken, whatever became of it.
    issued: tuple[int, ...] = ()
    # The highest number ever seen, which may have been someone else's.
    last_version: int = 0
    # A version on its way in or out. Unless the config pins it, the next writer removes it.
    pending: int | None = None
    # Unfinished versions that a writer was not allowed to delete. The next that may, does.
    abandoned: tuple[int, ...] = ()


def read_ledger(folder: ModelFolder) -> Ledger:
    """Return the model's ledger, which is empty for a model that we have never published."""
    path = folder.side_file("ledger")
    try:
        return Ledger.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Ledger()
    except ValidationError as error:
        raise InputError(
            f"{shown(path)} is damaged. Delete it; it only counts versions."
        ) from error
