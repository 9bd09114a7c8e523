"""The pieces that architectures are written with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from layerdiff.errors import InputError
from layerdiff.graph.attention import Cache, Mix, Scores, Softmax, grouped
from layerdiff.graph.node import Graph, Node, Operation
from layerdiff.graph.operations import Add, Linear
from layerdiff.models.config import Config
from layerdiff.weights.store import Store, Weight

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_quick",
    "relu": "relu",
    "relu2": "relu_squared",
}


class Builder:
    """Collects nodes. Roles get the prefix of the current `layer`; methods return the new node's name."""

    def __init__(self, config: Config, store: Store, from_gguf: bool) -> None:
        self.config = config
        self.store = store
        self.from_gguf = from_gguf
        self.layer: int | None = None
        self._nodes: dict[str, Node] = {}

    def graph(self) -> Graph:
        return Graph(self._nodes.values())

    def stem(self, hugging_face: str, gguf: str) -> str:
        """The file's name for a module; `{}` stands for the layer. Base and multimodal models have other prefixes."""
        if self.from_gguf:
            return gguf.format(self.layer)
        stem = hugging_face.format(self.layer)
        bare = stem.partition(".")[2]
        forms = (bare, f"language_model.{stem}", f"model.language_model.{bare}", f"language_model.{bare}")
        return next((each for each in forms if self.has(f"{each}.weight")), stem)

    def enter_language_model(self) -> None:
        """Go on with the text settings of a multimodal model. The others do not bear on text."""
        text = self.config.get("text_config") or {}
        if not isinstance(text, dict):
            raise self.config.refusal("text_config")
        self.config = Config(text, f"{self.config.origin} (text_config)")

    def has(self, name: str) -> bool:
        return name in self.store.tensors

    def weight(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        stored = self.store.tensors.get(name)
        if stored is None:
            raise InputError(
                f"{self.config.origin}: the weight {name} is missing. Convert or download the model again."
            )
        if stored.shape != (shape[::-1] if transposed else shape):
            raise InputError(
                f"{self.config.origin}: {name} has shape {list(stored.shape)}, but the config implies "
                f"{list(shape[::-1] if transposed else shape)}. Use the config that belongs to these weights."
            )
        return Weight(name, shape, transposed)

    def add(self, role: str, operation: Operation, *inputs: str, width: int | None = None, heads: int = 0) -> str:
        """Add a node, by default of the shape of its first input."""
        name = role if self.layer is None else f"layers.{self.layer}.{role}"
        if width is None:
            width, heads = self._nodes[inputs[0]].width, self._nodes[inputs[0]].heads
        self._nodes[name] = Node(name, operation, inputs, width, heads)
        return name

    def linear(
        self, role: str, stem: str, source: str, width: int, *, bias: bool, heads: int = 0, transposed: bool = False
    ) -> str:
        return self.add(role, self._product(stem, source, width, bias, transposed), source, width=width, heads=heads)

    def projections(
        self,
        parts: Mapping[str, tuple[int, int]],
        stems: Sequence[str],
        source: str,
        *,
        bias: bool,
        transposed: bool = False,
    ) -> list[str]:
        """A node for each role of `parts`, which gives its width and heads. A single stem holds all, in order."""
        if len(stems) > 1:
            return [
                self.linear(role, stem, source, width, bias=bias, heads=heads, transposed=transposed)
                for stem, (role, (width, heads)) in zip(stems, parts.items(), strict=True)
            ]
        whole = self._product(stems[0], source, sum(width for width, _ in parts.values()), bias, transposed)
        names, first = [], 0
        for role, (width, heads) in parts.items():
            weights = (replace(each, shape=(width, *each.shape[1:]), first=first) for each in whole.weights().values())
            part = Linear(next(weights), next(weights, None))
            names.append(self.add(role, part, source, width=width, heads=heads))
            first += width
        return names

    def _product(self, stem: str, source: str, width: int, bias: bool, transposed: bool = False) -> Linear:
        weight = self.weight(f"{stem}.weight", width, self._nodes[source].width, transposed=transposed)
        biased = self.has(f"{stem}.bias") if self.from_gguf else bias
        return Linear(weight, self.weight(f"{stem}.bias", width) if biased else None)

    def attention(
        self, queries: str, keys: str, values: str, scale: float, window: int | None = None, cap: float | None = None
    ) -> str:
        heads, width = self._nodes[queries].heads, self._nodes[queries].width
        head_map = grouped(heads, self._nodes[keys].heads)
        keys, values = self.add("k_cache", Cache(), keys), self.add("v_cache", Cache(), values)
        scores = self.add("scores", Scores(width // heads, head_map, scale, cap), queries, keys, width=0, heads=heads)
        probabilities = self.add("probs", Softmax(heads, window), scores)
        return self.add("attn", Mix(width // heads, head_map), probabilities, values, width=width, heads=heads)

    def residual(self, role: str, stream: str, branch: str) -> str:
        return self.add(role, Add(), stream, branch)

    def head(self, source: str, table: Weight, tied_by_default: bool, cap: float | None = None) -> str:
        stem = self.stem("lm_head", "output")
        tied = self.config.get("tie_word_embeddings", tied_by_default)
        # Where a file holds a head of its own, transformers and llama.cpp both use it, whatever the config says.
        own = self.has(f"{stem}.weight") or not (tied or self.from_gguf)
        product = self._product(stem, source, table.shape[0], bias=False) if own else Linear(table)
        return self.add("logits", replace(product, cap=cap), source, width=table.shape[0])

    def activation(self, key: str, default: str) -> str:
        name: Any = self.config.get(key, default)
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise self.config.refusal(key)
        return _ACTIVATIONS[name]
