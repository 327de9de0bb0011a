"""The `task_options` of a black box, which say what its signature cannot."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from tritonproof.spec.section import CommaList, Section

_Names = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], CommaList]


class DataOptions(Section):
    """How files and columns become a deployment's inputs, and how its answers meet their labels."""

    # The columns of a matrix, in order.
    columns: _Names = ()
    # The name of each class, in the order of the model's numbers.
    classes: _Names = ()
    # What an input of floats holds of a picture.
    pixels: Literal["0-1", "0-255", "imagenet"] = "0-1"
    sample_rate: PositiveInt = 16_000
    base64: bool = False
    # Values for the inputs that go beside a picture or a sound.
    inputs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
