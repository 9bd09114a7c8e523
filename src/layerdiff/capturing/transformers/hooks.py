"""Attaches a session to a model's modules, and detaches it again."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from layerdiff.capturing.transformers.attention import by_token, watch_attention
from layerdiff.capturing.transformers.session import Session
from layerdiff.capturing.transformers.stock import is_stock


@dataclass(frozen=True)
class _Layout:
    """Where an architecture keeps its modules. Each tap is a module, the role of its input and that of its output."""

    layers: str
    final_norm: str
    attention: str
    attention_taps: tuple[tuple[str, str, str], ...]
    feed_forward_taps: tuple[tuple[str, str, str], ...]
    rotary: bool


_DECODER = _Layout(
    "layers",
    "norm",
    "self_attn",
    (
        ("input_layernorm", "", "attn_norm"),
        *((f"self_attn.{role}_proj", "", role) for role in "qkv"),
        ("self_attn.qkv_proj", "", "q k v"),
        *((f"self_attn.{role}", "", role) for role in ("q_norm", "k_norm")),
        ("self_attn.o_proj", "attn", ""),
    ),
    (
        ("post_attention_layernorm", "attn_residual", "ffn_norm"),
        ("mlp.gate_proj", "", "ffn_gate"),
        ("mlp.up_proj", "", "ffn_up"),
        ("mlp.gate_up_proj", "", "ffn_gate ffn_up"),
        ("mlp.down_proj", "ffn_act", ""),
        ("mlp.gate", "", "router"),
        ("mlp", "", "ffn_out"),
    ),
    rotary=True,
)
_GEMMA = replace(
    _DECODER,
    feed_forward_taps=(
        ("post_attention_layernorm", "", "attn_post_norm"),
        ("pre_feedforward_layernorm", "attn_residual", "ffn_norm"),
        *_DECODER.feed_forward_taps[1:],
        ("post_feedforward_layernorm", "", "ffn_post_norm"),
    ),
)
_GPT2 = _Layout(
    "h",
    "ln_f",
    "attn",
    (("ln_1", "", "attn_norm"), ("attn.c_attn", "", "q k v"), ("attn.c_proj", "attn", "")),
    (
        ("ln_2", "attn_residual", "ffn_norm"),
        ("mlp.c_fc", "", "ffn_up"),
        ("mlp.c_proj", "ffn_act", ""),
        ("mlp", "", "ffn_out"),
    ),
    rotary=False,
)
_LAYOUTS = {
    "gpt2": _GPT2,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma3": replace(_GEMMA, layers="language_model.layers", final_norm="language_model.norm"),
}
"""Any other architecture that has a graph names its modules as Llama does."""


@contextmanager
def instrumented(whole: Any, path: Path) -> Iterator[Session]:
    with closing(Session(whole, path)) as session, ExitStack() as undo:
        _Hooks(session, _LAYOUTS.get(whole.config.model_type, _DECODER), undo).attach(whole)
        yield session


class _Hooks:
    """They run after any hooks of the user's, and so see what the model goes on with. All of them return None."""

    def __init__(self, session: Session, layout: _Layout, undo: ExitStack) -> None:
        self.session, self.layout, self.undo = session, layout, undo
        self.stock_layers: set[int] = set()
        self.hook_count = 0
        self.shares: dict[str, int] = {}
        """Of the columns of a fused projection, where they are not equal."""

    def attach(self, whole: Any) -> None:
        session, base = self.session, whole.base_model
        parameters = list(inspect.signature(type(base).forward).parameters)[1:]

        def begin(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            given = dict(zip(parameters, arguments, strict=False)) | options
            session.layer, session.attention = None, str(text._attn_implementation)
            session.begin_call(given, _cache_among(given.values()))

        text = base.config.get_text_config()
        self.shares["q"] = text.num_attention_heads // getattr(text, "num_key_value_heads", text.num_attention_heads)
        self.before(base, begin)
        attentions = set()
        for index, layer in enumerate(base.get_submodule(self.layout.layers)):
            attentions.add(self.attach_layer(index, layer))
        self.attach_attention_functions(attentions)
        self.tap(base, self.layout.final_norm, "", "final_norm", None, None)
        self.after(base, lambda output, options: session.end_call())
        if whole is not base and whole.get_output_embeddings() is not None:
            self.after(whole, session.record_logits)
        self.hook_count = RemovableHandle.next_id

    def attach_layer(self, index: int, layer: Any) -> Module:
        session = self.session
        attention: Module = getattr(layer, self.layout.attention)
        # On a GPU a copy costs about as much as the operation that made the tensor.
        if next(layer.parameters()).is_cuda and is_stock(layer):
            self.stock_layers.add(index)

        def enter(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if index == 0:
                self.hold("embed", _first(arguments, options))
            session.layer, session.past_attention = index, False
            session.borrowing = (
                index in self.stock_layers
                and RemovableHandle.next_id == self.hook_count  # no hook was added since
                and session.attention == "sdpa"
                and not torch.is_grad_enabled()
            )

        def leave(output: Any, options: dict[str, Any]) -> None:
            self.hold("out", output)
            session.end_layer()

        self.before(layer, enter)
        for late, taps in ((False, self.layout.attention_taps), (True, self.layout.feed_forward_taps)):
            for tap in taps:
                self.tap(layer, *tap, index, late)
        self.attach_attention(attention)
        if experts := dict(layer.named_modules()).get("mlp.experts"):
            self.before(experts, self.hold_choice)
        self.after(layer, leave)
        return attention

    def attach_attention(self, attention: Any) -> None:
        session = self.session
        watching = self.undo.enter_context(ExitStack())

        def enter(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            watching.close()
            cache = session.cache = _cache_among((*arguments, *options.values()))
            if cache is None or not self.layout.rotary:
                return
            update = cache.update

            def watched(key_states: Tensor, *rest: Any, **named: Any) -> Any:
                session.hold("k_rope", by_token(key_states))
                return update(key_states, *rest, **named)

            _shadow(cache, "update", watched, watching)

        def leave(output: Any, options: dict[str, Any]) -> None:
            watching.close()
            self.hold("attn_out", output)
            session.past_attention = True

        self.before(attention, enter)
        self.after(attention, leave)
        if getattr(attention, "reorder_and_upcast_attn", False):  # GPT-2's own path, which no registry knows
            watched = partial(self.attend, attention._upcast_and_reordered_attn)
            _shadow(attention, "_upcast_and_reordered_attn", watched, self.undo)

    def attach_attention_functions(self, attentions: set[Module]) -> None:
        """Wrap whichever function the model looks up, be it stock, registered or patched."""
        look_up = ALL_ATTENTION_FUNCTIONS.get_interface

        def watched(function: Callable[..., Any], module: Module, *arguments: Any, **options: Any) -> Any:
            if module not in attentions:  # the registry serves every model in the process
                return function(module, *arguments, **options)
            return self.attend(partial(function, module), *arguments, **options)

        def replacement(*arguments: Any, **options: Any) -> Callable[..., Any]:
            return partial(watched, look_up(*arguments, **options))

        _shadow(ALL_ATTENTION_FUNCTIONS, "get_interface", replacement, self.undo)

    def attend(
        self, function: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Any:
        call = partial(function, query, key, value, *rest, **options)
        return watch_attention(self.session, self.layout.rotary, (query, key, value), rest[0] if rest else None, call)

    def hold_choice(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """The ids and the weights that the experts are given, after their input."""
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
        for each in tensors[1:3]:
            self.session.hold("expert_weights" if each.is_floating_point() else "experts", each)

    def tap(
        self, owner: Module, name: str, input_role: str, output_role: str, layer: int | None, late: bool | None
    ) -> None:
        """One module object may serve in several places, so a tap listens only during its own half of its layer."""
        try:
            module = owner.get_submodule(name)
        except AttributeError:
            return  # this architecture has none, or the user fused it away
        session, hold = self.session, self.hold

        # These run hundreds of times in each call, so they are registered with nothing in between.
        def take_input(_: Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if session.layer == layer and late in (None, session.past_attention):
                hold(input_role, _first(arguments, options), replace=False)

        def take_output(_: Module, arguments: object, output: Any) -> None:
            if session.layer == layer and late in (None, session.past_attention):
                hold(output_role, output)

        def tapped(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            if input_role:
                take_input(module, arguments, options)
            output = forward(*arguments, **options)
            if output_role:
                take_output(module, arguments, output)
            return output

        if layer in self.stock_layers:  # it has no hooks to come after, and a hook slows the call down
            _shadow(module, "forward", partial(tapped, module.forward), self.undo)
            return
        if input_role:
            self.undo.callback(module.register_forward_pre_hook(take_input, with_kwargs=True).remove)
        if output_role:
            self.undo.callback(module.register_forward_hook(take_output).remove)

    def hold(self, roles: str, values: Any, replace: bool = True) -> None:
        """Several roles share the columns."""
        tensor, session = values[0] if isinstance(values, tuple) else values, self.session
        if tensor.ndim == 4 and tensor.shape[1] != session.count:
            tensor = by_token(tensor)
        if " " not in roles:
            session.hold(roles, tensor, replace=replace)
            return
        shares, rows = {role: self.shares.get(role, 1) for role in roles.split()}, tensor.reshape(session.rows, -1)
        widths = [rows.shape[1] * share // sum(shares.values()) for share in shares.values()]
        for role, part in zip(shares, rows.split(widths, -1), strict=True):
            session.hold(role, part, replace=replace)

    def before(self, module: Module, hook: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> None:
        handle = module.register_forward_pre_hook(lambda _, given, options: hook(given, options), with_kwargs=True)
        self.undo.callback(handle.remove)

    def after(self, module: Module, hook: Callable[[Any, dict[str, Any]], None]) -> None:
        handle = module.register_forward_hook(lambda _, given, options, out: hook(out, options), with_kwargs=True)
        self.undo.callback(handle.remove)


def _shadow(owner: object, method: str, replacement: Callable[..., Any], undo: ExitStack) -> None:
    """Replace a method on one object. `mock.patch` is too slow to run in every layer."""
    own = vars(owner)
    undo.callback(partial(own.__setitem__, method, own[method]) if method in own else partial(own.pop, method))
    own[method] = replacement


def _first(arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if arguments and isinstance(arguments[0], Tensor):
        return arguments[0]
    return next(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))


def _cache_among(values: Iterable[Any]) -> Any:
    """By type, since the name of the argument has changed between releases."""
    return next((each for each in values if isinstance(each, transformers.Cache)), None)
