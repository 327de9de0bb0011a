"""Batches of token ids: their inputs, their padding, and how to shrink one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tritonproof.core.binding import Port
from tritonproof.errors import InputError, SignatureMismatch
from tritonproof.models.skeleton import reads_last_token, takes_input, usable_length
from tritonproof.spec import Limits
from tritonproof.tasks.codec import BatchTraits
from tritonproof.tasks.thresholds import length_thresholds
from tritonproof.tensors import Array, Arrays, Capacity

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"

# Attention needs memory with the square of the length. This is 32 rows of 512 tokens.
_ATTENTION_CELLS = 32 * 512**2
# So many multiplications take two slow cores about half of the default request timeout.
_PROBE_PRODUCTS = 1 << 40
# This bounds the outputs of one probe, for a model that scores every token.
_PROBE_VALUES = 1 << 24


@dataclass(frozen=True)
class TokenLayout:
    """The ids, lengths and padding that a model and its deployment take."""

    vocabulary: int
    pad_id: int
    # 0 for a model that takes no token types.
    type_count: int
    max_length: int
    min_length: int = 1
    # No text has fewer real tokens than this, as where each starts with a prompt.
    least_tokens: int = 1
    padding: tuple[str, ...] = ("right", "left", "holes")
    capacity: Capacity = Capacity(max_rows=8)  # noqa: RUF009 (frozen)
    # The id that must end each row, for a model that reads its answer there.
    end_id: int | None = None
    # The lengths past which the model computes differently.
    thresholds: tuple[int, ...] = ()
    # The longest input before `limits` cut it, if they did.
    uncut_length: int | None = None
    # How many values the model gives for each token, where that makes long probes costly.
    values_per_token: int = 1
    # How many weights multiply each token, which is most of what a probe costs.
    weights_per_token: int = 1

    @classmethod
    def of(cls, skeleton: Any, tokenizer: Any) -> "TokenLayout":
        """Read the layout from a model's structure and its tokenizer."""
        config = skeleton.config
        if len(tokenizer) > config.vocab_size:
            raise InputError(
                f"The tokenizer has {len(tokenizer)} tokens and the model only "
                f"{config.vocab_size}. Use the tokenizer that the model was trained with."
            )
        types = getattr(config, "type_vocab_size", 0)
        typed = types > 1 and takes_input(skeleton, TYPES) and TYPES in tokenizer.model_input_names
        # A model that reads its last token finds it by the id that its own config names.
        pad_ids = [tokenizer.pad_token_id, getattr(config, "pad_token_id", None)]
        if reads_last_token(skeleton):
            pad_ids.reverse()
        pad_id = next((each for each in pad_ids if each is not None and each >= 0), 0)
        return cls(
            config.vocab_size,
            pad_id,
            types if typed else 0,
            usable_length(skeleton),
            end_id=config.eos_token_id if getattr(config, "is_encoder_decoder", False) else None,
            thresholds=tuple(length_thresholds(config)),
            weights_per_token=skeleton.num_parameters(exclude_embeddings=True) or 1,
        )

    @property
    def ports(self) -> tuple[Port, ...]:
        """The inputs that the model takes."""
        types = Port(TYPES, "integer", self.type_count - 1, dispensable=True)
        unused_types = Port(TYPES, "integer", filler=lambda arrays: np.zeros_like(arrays[IDS]))
        return (
            Port(IDS, "integer", self.vocabulary - 1),
            Port(MASK, "integer", 1, dispensable=True),
            types if self.type_count else unused_types,
        )

    def within(self, limits: Limits, capacity: Capacity) -> "TokenLayout":
        """Narrow the layout to the user's declared limits and the deployment's shapes."""
        fixed = capacity.fixed_length
        if fixed and fixed > self.max_length:
            raise SignatureMismatch(
                f"the deployment takes exactly {fixed} tokens, "
                f"and the reference at most {self.max_length}",
                "config",
            )
        longest = min(size for size in (self.max_length, limits.max_length, fixed) if size)
        if limits.min_length > longest:
            raise InputError(f"'limits.min_length' is past the longest input, {longest}. Lower it.")
        if (fixed or limits.min_length > 1) and not {"left", "right"} & set(limits.padding):
            raise InputError("Short inputs must be padded. Add right or left to 'limits.padding'.")
        return replace(
            self,
            max_length=longest,
            uncut_length=fixed or self.max_length,
            min_length=limits.min_length,
            padding=limits.padding,
            capacity=capacity.within(limits.max_batch_size),
        )

    def affordable_rows(self, length: int) -> int:
        """Return how many rows of that length one probe can hold, in memory and in time."""
        by_outputs = _PROBE_VALUES // (length * self.values_per_token)
        by_time = max(_PROBE_PRODUCTS // (length * self.weights_per_token), 2)
        return max(min(_ATTENTION_CELLS // length**2, by_outputs, by_time), 1)

    def export_example(self) -> Arrays:
        """Return a small batch for the exporter to trace."""
        # Axes of distinct sizes and some padding, so that the tracer assumes nothing of either.
        ids = np.random.default_rng(0).integers(self.vocabulary, size=(3, 7))
        example = {IDS: ids, MASK: np.ones_like(ids)}
        example[MASK][0, -2:] = 0
        if self.end_id is not None:
            # Such a model reads its answer at the end token, and insists on one in each row.
            ids[ids == self.end_id] = (self.end_id + 1) % self.vocabulary
            ids[np.arange(len(ids)), example[MASK].sum(axis=1) - 1] = self.end_id
        return example | ({TYPES: ids % self.type_count} if self.type_count else {})

    @property
    def can_pad(self) -> bool:
        return "right" in self.padding or "left" in self.padding

    def collate(self, rows: Sequence[Arrays]) -> Arrays:
        """Pad rows into one batch, on the side that the limits allow."""
        longest = max(len(row[IDS]) for row in rows)
        width = self.capacity.fixed_length or max(longest, self.min_length)
        batch = {
            name: np.full((len(rows), width), self.pad_id if name == IDS else 0, np.int64)
            for name in rows[0]
        }
        for index, row in enumerate(rows):
            size = len(row[IDS])
            place = slice(size) if "right" in self.padding else slice(width - size, width)
            for name, values in row.items():
                batch[name][index, place] = values
        return self.capacity.fill(batch)

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        """Drop the padding and cut both ends, as far as the batch still fails."""
        real = significant(inputs)
        if self.can_pad or len(real) == 1:
            rows = [{n: a[i, real[i]] for n, a in inputs.items()} for i in range(len(real))]
            unpadded = self.collate(rows)
            inputs = unpadded if not real.all() and fails(unpadded) else inputs

        def cut(start: int, stop: int) -> Arrays:
            columns = {name: array[:, start:stop] for name, array in inputs.items()}
            return self.collate([{n: a[i] for n, a in columns.items()} for i in range(len(real))])

        def cut_fails(start: int, stop: int) -> bool:
            smaller = cut(start, stop)
            return bool(significant(smaller).any(axis=1).all()) and fails(smaller)

        width = inputs[IDS].shape[1]
        stop = bisect_left(range(width), True, lo=1, key=lambda end: cut_fails(0, end))
        kept = bisect_left(range(stop), True, lo=1, key=lambda size: cut_fails(stop - size, stop))
        return cut(stop - kept, stop)


def significant(inputs: Arrays) -> Array:
    """Mark the positions that are not padding."""
    return inputs[MASK].astype(bool)


def traits(inputs: Arrays) -> BatchTraits:
    """Describe a batch's size, its longest row, and its kinds of padding."""
    real = significant(inputs)
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(axis=1)
    kinds = {"left": not real[:, 0].all(), "right": not real[:, -1].all(), "holes": runs.max() > 1}
    length = int(np.flatnonzero(real.any(axis=0))[-1]) + 1
    return BatchTraits(len(real), length, frozenset(kind for kind, found in kinds.items() if found))


def lone_token(inputs: Arrays) -> str | None:
    """Name the token id of a batch that holds only one."""
    ids = inputs[IDS][significant(inputs)]
    return f"token id {ids[0]}" if len(set(ids.tolist())) == 1 else None
