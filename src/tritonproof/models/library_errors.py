"""Turn what transformers and peft print or raise while loading into one short error."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tritonproof.errors import (
    EnvironmentProblem,
    InputError,
    TritonproofError,
    first_line,
    missing_extra,
)


@contextmanager
def loading(what: str, label: str) -> Iterator[None]:
    """Silence transformers, and raise InputError if `what` of the model `label` fails to load."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except TritonproofError:
        raise
    except Exception as error:  # Each file format has errors of its own.
        if "requires the timm library" in " ".join(str(error).split()):
            raise missing_extra(f"{label} is built with timm, which", "timm") from error
        if "torchvision::" in "".join(traceback.format_exception(error)):
            raise EnvironmentProblem(
                "The installed torchvision was built for another torch, so transformers cannot "
                "load any model. Install the two from one index, or run: pip uninstall torchvision"
            ) from error
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{label} needs code from its own repository, which would run with your "
                "rights. Read that code, and then pass --trust-remote-code."
            ) from error
        raise InputError(
            f"Cannot load {what} of {label}: {first_line(error)}. "
            "Check the model's files and any config overrides."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
