"""Names steps: as in a built-in graph where their place shows that they mean the same, and else after their module."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from layerdiff.graph.black_box import Scale
from layerdiff.graph.operations import Add, Embed, Linear, Norm
from layerdiff.models.traced.attention import Attention
from layerdiff.models.traced.network import Call
from layerdiff.models.traced.steps import COPIES, Step, readers_of
from layerdiff.trace.node_names import ROLES

_SHORTER = (
    (re.compile(r"^(self_attn|self_attention|attention)(?=\.|$)"), "attn"),
    (re.compile(r"^(mlp|feed_forward|block_sparse_moe)(?=\.|$)"), "ffn"),
    (re.compile(r"_proj$"), ""),
    (re.compile(r"\W+"), "_"),
)
_ENDINGS: dict[type, str] = {Scale: "scaled", Add: "added"}
_OUTER_PATH = re.compile(r"^.*\.(?=\D)")
_RESERVED = {*ROLES, "embed", "final_norm", "logits", "tokens", "steps", "token_probs", "next_token"}


def name_steps(steps: Sequence[Step], layers: Sequence[Call], attentions: Mapping[Step, Attention]) -> None:
    """`steps` are in order. Their `embed`, `out` and `logits` have their roles already."""
    readers = readers_of(steps)
    by_layer: dict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        by_layer[step.layer].append(step)
    for layer, call in enumerate(layers):
        _Layer(by_layer[layer], readers, call).name(attentions)
    last = [step for step in steps[steps.index(by_layer[len(layers) - 1][-1]) :] if isinstance(step.operation, Norm)]
    if len(last) == 1 and last[0].role is None:
        last[0].role = "final_norm"
    _name_after_modules(by_layer[None], "", set(_RESERVED))
    outside = {str(step.role) for step in by_layer[None]}
    for layer, call in enumerate(layers):
        _name_after_modules(by_layer[layer], call[-1][0], _RESERVED | outside)


def _name_after_modules(steps: Sequence[Step], prefix: str, taken: set[str]) -> None:
    for step in (step for step in steps if step.role is None):
        if isinstance(step.operation, Embed):
            stem = "token_embed"
        elif step.sites:
            site = step.sites[0]
            stem = site.path.removeprefix(f"{prefix}.") if prefix else _OUTER_PATH.sub("", site.path)
            for pattern, replacement in _SHORTER:
                stem = pattern.sub(replacement, stem)
            stem += "_in" * (site.side == "input")
        else:
            ending = _ENDINGS.get(type(step.operation), "part")
            stem = f"{step.inputs[-1].role}_{ending}"
        options = (stem, f"{stem}_output", *(f"{stem}_{number}" for number in range(2, len(steps) + 2)))
        step.role = next(each for each in options if each not in taken)
        taken.add(step.role)


class _Layer:
    def __init__(self, steps: list[Step], readers: Mapping[Step, list[Step]], call: Call) -> None:
        self.steps, self.readers, self.call = steps, readers, call

    def name(self, attentions: Mapping[Step, Attention]) -> None:
        attending = [step for step in self.steps if step.flow.cores]
        if len(attending) == 1:
            self._attention(attending[0], attentions.get(attending[0]))
        choosing = [step for step in self.steps if self._uses_experts(step)]
        blocks = [step for step in self.steps if self._ends_feed_forward(step)]
        if choosing:
            self._mixture(choosing[0])
        elif len(blocks) == 1:
            self._feed_forward(blocks[0])
        sums = [step for step in self.steps if isinstance(step.operation, Add) and step.inputs[0].layer != step.layer]
        # Whatever mixes the tokens in place of attention has the same things around it.
        mixes = not attending and len(sums) == 1 and self._give(sums[0], "attn_residual")
        if sums and (mixes or any(map(self._spans, self.steps))) and self._is_before_branch(self.steps[0]):
            self._give(self.steps[0], "attn_norm")

    def _give(self, step: Step | None, role: str, kind: type | None = None) -> bool:
        free = step in self.steps and all(each.role != role for each in self.steps)
        if step is None or step.role or not free or (kind and not isinstance(step.operation, kind)):
            return False
        step.role = role
        return True

    def _only_reader(self, step: Step) -> Step | None:
        return self.readers[step][0] if len(self.readers[step]) == 1 else None

    def _is_before_branch(self, step: Step) -> bool:
        """A norm that the residual stream does not pass through."""
        in_stream = any(isinstance(each.operation, Add) for each in self.readers[step])
        return isinstance(step.operation, Norm) and not in_stream

    @staticmethod
    def _uses_experts(step: Step) -> bool:
        chooses = bool(step.flow.operations & {"topk", "argmax"}) and not step.flow.cores
        return bool(step.sites) and (chooses or step.sites[0].path.endswith(".experts"))

    @staticmethod
    def _spans(step: Step) -> bool:
        return bool(step.flow.cores or step.flow.operations & {"convolution", "cumsum", "stack"})

    def _attention(self, step: Step, found: Attention | None) -> None:
        for role, source in zip("qkv", found.sources, strict=True) if found else ():
            if isinstance(source.operation, Norm) and self._give(source, f"{role}_norm"):
                source.inputs[0].heads, source = source.heads, source.inputs[0]
            if not source.flow.parameters and not source.flow.operations <= COPIES:
                continue
            if self._give(source, role) and self._is_before_branch(source.inputs[0]):
                self._give(source.inputs[0], "attn_norm")
        projection = self._only_reader(step)
        if projection and self._give(projection, "attn_out", Linear):
            self._give(step, "attn")
            self._after_branch(projection, "attn")

    def _after_branch(self, step: Step, half: str) -> None:
        reader = self._only_reader(step)
        after = reader and self._only_reader(reader)
        if (
            reader
            and after
            and isinstance(after.operation, Add | Scale)
            and self._give(reader, f"{half}_post_norm", Norm)
        ):
            reader = after
        if reader and isinstance(reader.operation, Scale):
            reader = self._only_reader(reader)
        if half == "attn" and reader and reader.inputs[0].layer != reader.layer:
            self._give(reader, "attn_residual", Add)

    def _ends_feed_forward(self, step: Step) -> bool:
        """A projection of some function of one or two projections of the same value, token by token."""
        if not isinstance(step.operation, Linear) or step.role == "attn_out":
            return False
        inner = step.inputs[0]
        if isinstance(inner.operation, Norm | Linear | Add) or self._spans(inner) or not 0 < len(inner.inputs) <= 2:
            return False
        projected = all(isinstance(each.operation, Linear) and each.width == inner.width for each in inner.inputs)
        return projected and len({each.inputs[0] for each in inner.inputs}) == 1

    def _feed_forward(self, down: Step) -> None:
        inner = down.inputs[0]
        self._give(inner, "ffn_act")
        # Only an activation of ours says which of two inputs is the gate.
        if inner.operation or len(inner.inputs) == 1:
            for role, each in zip(("ffn_up", "ffn_gate"), reversed(inner.inputs), strict=False):
                self._give(each, role)
        self._before_feed_forward(inner.inputs[0].inputs[0])
        if self._give(down, "ffn_out"):
            self._after_branch(down, "ffn")

    def _before_feed_forward(self, step: Step) -> None:
        if self._is_before_branch(step):
            self._give(step, "ffn_norm")

    def _mixture(self, choosing: Step) -> None:
        routers = [each for each in choosing.inputs if isinstance(each.operation, Linear)]
        if len(routers) == 1 and self._give(routers[0], "router"):
            self._before_feed_forward(routers[0].inputs[0])
        # Shared experts count too, so the result is that of the layer's own module around the choice.
        block = choosing.sites[0].call[: len(self.call) + 1]
        for step in self.steps:
            ends = any((site.call, site.side) == (block, "output") for site in step.sites)
            if ends and self._give(step, "ffn_out"):
                self._after_branch(step, "ffn")
