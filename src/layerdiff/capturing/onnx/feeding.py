"""What a decoder's inputs and outputs mean, and the values to feed it in a forward call."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from layerdiff.capturing.onnx.export import BRANCH_INPUT, Part
from layerdiff.errors import InputError
from layerdiff.numerics.formats import Array

_PAST = re.compile(r"past(_key_values?)?")


class Signature:
    def __init__(self, part: Part) -> None:
        graph, self._path = part.model.graph, part.path
        weights = {weight.name for weight in graph.initializer}
        self._inputs = {each.name: each.type.tensor_type for each in graph.input if each.name not in weights}
        outputs = [each.name for each in graph.output]
        integers = [name for name in self._inputs if self._type(name).kind == "i"]
        if not integers or "inputs_embeds" in self._inputs:
            raise InputError(f"{part.path} takes no token ids. Export the decoder with its embedding, on input_ids.")
        self.tokens = "input_ids" if "input_ids" in self._inputs else integers[0]
        self.logits = "logits" if "logits" in outputs else outputs[0]
        self.presents = [name for name in outputs if name != self.logits]
        self.pasts = [
            name for name in self._inputs if self._type(name).kind not in "iub" and len(self._sizes(name)) > 3
        ]
        self.length = (self._sizes(self.tokens) or [None])[-1]
        """The number of tokens in a call, where the export has fixed it."""
        if fixed := next((name for name in self.pasts if self._sizes(name)[-2]), None):
            raise InputError(f"{part.path} has a cache of fixed length ({fixed}). Export it with that axis dynamic.")

    def pasts_from(self, presents: Mapping[str, Array]) -> dict[str, Array]:
        """The cache that a call returned, under the names by which this graph takes it: alike, or in the same order."""
        names = [_PAST.sub("present", name, count=1) for name in self.pasts]
        names = names if presents.keys() >= set(names) else list(presents)
        if len(names) != len(self.pasts):
            raise InputError(
                f"{self._path} takes {len(self.pasts)} cache tensors and returns {len(names)}. "
                "Name them past_key_values.N.key and present.N.key, or pass --no-cache."
            )
        return {past: presents[name] for past, name in zip(self.pasts, names, strict=True)}

    def empty_pasts(self, heads: int, head_size: int) -> dict[str, Array]:
        """Sizes that the export leaves open are the model's."""
        pasts = {}
        for name in self.pasts:
            sizes = self._sizes(name)
            defaults = [*[1] * (len(sizes) - 3), heads, 0, head_size]
            pasts[name] = np.zeros([size or each for size, each in zip(sizes, defaults, strict=True)], self._type(name))
        return pasts

    def feed(self, ids: Sequence[int], start: int, pasts: Mapping[str, Array]) -> dict[str, Array]:
        """For a call on `ids` after `start` tokens. An export of fixed length gets padding on the right."""
        count = self.length or len(ids)
        positions = np.arange(start, start + count)
        values = {
            "attention_mask": np.arange(start + count) < start + len(ids),
            "position_ids": positions,
            "cache_position": positions,
            "token_type_ids": np.zeros(count),
            BRANCH_INPUT: start > 0,
            "num_logits_to_keep": 0,
            "logits_to_keep": 0,
            "past_sequence_length": start,
            "total_sequence_length": start + count,
            "seqlens_k": start + count - 1,
            self.tokens: [*ids, *[0] * (count - len(ids))],
        }
        feed = dict(pasts)
        for name in self._inputs.keys() - pasts.keys():
            rank = len(self._sizes(name))
            if name not in values or rank > 2:
                raise InputError(
                    f"{self._path} has the input {name!r} with {rank} axes, which layerdiff cannot fill. "
                    "Run it yourself, and record its outputs with layerdiff.Recorder."
                )
            feed[name] = np.array(values[name], self._type(name), ndmin=rank)
        return feed

    def _type(self, name: str) -> np.dtype[np.generic]:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self._inputs[name].elem_type))

    def _sizes(self, name: str) -> list[int | None]:
        return [each.dim_value if each.dim_value > 0 else None for each in self._inputs[name].shape.dim]
