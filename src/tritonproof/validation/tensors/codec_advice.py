"""What to tell a user whose deployment we could not tell how to speak to."""

from collections.abc import Sequence

from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Signature


def codec_advice(task: TensorTask, signature: Signature) -> str:
    """Return the start of a `--codec` file for this deployment, with a sentence before it."""
    needed = task.raw_inputs[:1] if "text" in task.raw_inputs else task.raw_inputs
    return codec_template(needed, [port.name for port in task.outputs], signature)


def codec_template(takes: Sequence[str], gives: Sequence[str], signature: Signature) -> str:
    """Return the same, from the names that an example has and those that an answer needs."""
    inputs = "".join(
        f"\n        {info.name!r}: ...,  # {info.datatype} {list(info.shape)}"
        for info in signature.inputs
        if not info.optional
    )
    outputs = "".join(
        f"\n    # outputs[{info.name!r}] is {info.datatype} {list(info.shape)}"
        for info in signature.outputs
    )
    return (
        "To say how it is spoken to, fill this in and give it as --codec codec.py. Either function "
        "may be left out.\n\n"
        f"def encode({', '.join(takes)}):\n    return {{{inputs}\n    }}\n\n"
        f"def decode(**outputs):{outputs}\n"
        f"    return {{{', '.join(f'{name!r}: ...' for name in gives)}}}"
    )
