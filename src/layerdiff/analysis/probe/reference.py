"""What the model predicts, and how far a server's rounding can move that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from layerdiff.analysis.formats_in_use import cache_points
from layerdiff.dialects.llama_cpp.rounding import precision_of
from layerdiff.graph.evaluate import Evaluator
from layerdiff.graph.run import Run
from layerdiff.models.model import Model
from layerdiff.numerics.formats import BFLOAT16, FLOAT16, Array, BlockFormat, format_named
from layerdiff.numerics.precision import Precision
from layerdiff.numerics.rounding import EXACT, Noise, Rounding
from layerdiff.servers.server import Server

_SAMPLES = 2
_WATCHED = 32
_FEWEST_ROWS = 4
_FOUR_BITS = BlockFormat("4-bit", 32, 7)
_ACTIVATIONS_OF_8_BITS = BlockFormat("8-bit", 32, 96)  # fewer levels than there are, for blocks with an outlier


def usual_precision(server: Server, model: Model, declared: str | None) -> Precision:
    """An API shows no number formats, so this is the coarsest that such a server uses by default."""
    quantised = any(tensor.block > 1 for tensor in model.store.tensors.values())
    if declared := declared or server.working_type:
        return Precision(format_named(declared), quantised_operands=quantised).allowing(cache_points(FLOAT16))
    if server.engine == "llamacpp":
        return precision_of({"FLASH_ATTN_EXT", "GELU"}, ("f16", "f16"), 0, on_device=True)
    return Precision(BFLOAT16, quantised_operands=quantised)


def with_other_weights(precision: Precision) -> Precision:
    """How far a quantised copy may be from the model. Noise on a product's input stands for that on its weight."""
    return precision.allowing({"operand": _FOUR_BITS})


def with_quantised_cache(precision: Precision) -> Precision:
    """How far a server may be from its own file."""
    return precision.allowing({"cache": _FOUR_BITS})


def with_quantised_kernels(precision: Precision) -> Precision:
    """How far a quantised server may be from itself, when the same tokens come in other batches."""
    return precision.allowing({"operand": _ACTIVATIONS_OF_8_BITS})


@dataclass(frozen=True)
class Prediction:
    logits: Array
    """`[rows, vocabulary]`"""
    noise: Array
    """`[rows]`, the standard deviation of each likely token's logit against the mean of those."""


class Reference:
    """The noise differs little from one text to another, and measuring it triples the cost. So it is measured once,
    and again only by a caller that is about to find fault."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._usual_noise: dict[str, float] = {}
        self._predict = lru_cache(4)(self._compute)

    def predict(self, ids: Sequence[int], first: int, precision: Precision, careful: bool = False) -> Prediction:
        """What follows each of `ids`, from the position `first` on."""
        key = repr(precision)
        if careful or key not in self._usual_noise:
            prediction = self._measure(tuple(ids), first, precision)
            if len(prediction.noise) >= _FEWEST_ROWS:
                self._usual_noise.setdefault(key, float(np.median(prediction.noise)))
            return replace(prediction, noise=np.maximum(prediction.noise, self._usual_noise.get(key, 0)))
        logits = self._predict(tuple(ids), first)[0]
        return Prediction(logits, np.full(len(logits), self._usual_noise[key]))

    def predict_reply(
        self, prompt: Sequence[int], reply: Sequence[int], precision: Precision, careful: bool = False
    ) -> Prediction:
        """A row for each token of `reply`, given those before it."""
        return self.predict([*prompt, *reply[:-1]], len(prompt) - 1, precision, careful)

    def _compute(self, ids: tuple[int, ...], first: int, rounding: Rounding = EXACT) -> Array:
        run = Run.from_calls([ids])
        self.model.check_input(run)
        evaluator = Evaluator(self.model.graph, self.model.store, run)
        ((_, lanes),) = evaluator.values({"logits": run.positions[first:]}, rounding)
        return lanes

    def _measure(self, ids: tuple[int, ...], first: int, precision: Precision) -> Prediction:
        noise = Noise(precision, _SAMPLES)
        lanes = self._compute(ids, first, noise)
        watched = min(_WATCHED, lanes.shape[-1])
        likely = np.take_along_axis(lanes, np.argpartition(lanes[:1], -watched)[..., -watched:], axis=-1)
        likely = noise.at("output", likely)
        spread = np.sqrt((likely[1:] - likely[0]).var(axis=-1).mean(axis=0))
        # The few draws of one row can all be small by chance.
        return Prediction(lanes[0].copy(), np.maximum(spread, np.median(spread)))
