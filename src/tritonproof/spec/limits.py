"""The part of a spec that declares which inputs a model need not take."""

from typing import Annotated, Literal

from pydantic import PositiveInt

from tritonproof.spec.section import CommaList, Section

Padding = Literal["right", "left", "holes"]


class Limits(Section):
    """The inputs that a model is declared to support. Probes stay inside these limits."""

    padding: Annotated[tuple[Padding, ...], CommaList] = ("right", "left", "holes")
    min_length: PositiveInt = 1
    max_length: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
