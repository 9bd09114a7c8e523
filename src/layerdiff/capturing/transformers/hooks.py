"""Attaches a session to a model's modules, and detaches it again."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from layerdiff.capturing.transformers.arrangement import Arrangement
from layerdiff.capturing.transformers.attention import watch_attention
from layerdiff.capturing.transformers.layouts import Layout, layout_of
from layerdiff.capturing.transformers.session import Session
from layerdiff.capturing.transformers.stock import stock_code

Before = Callable[[tuple[Any, ...], dict[str, Any]], None]
After = Callable[[Any], None]


@contextmanager
def instrumented(whole: Any, path: Path) -> Iterator[Session]:
    layout, text = layout_of(whole.config.model_type), whole.base_model.config.get_text_config()
    group = text.num_attention_heads // getattr(text, "num_key_value_heads", text.num_attention_heads)
    with closing(Session(whole, path, Arrangement(layout.heads_first, group))) as session, ExitStack() as undo:
        _Hooks(session, layout, undo).attach(whole, text)
        yield session


class _Hooks:
    """They run after any hooks of the user's, and so see what the model goes on with. All of them return None."""

    def __init__(self, session: Session, layout: Layout, undo: ExitStack) -> None:
        self.session, self.holding, self.layout, self.undo = session, session.holding, layout, undo
        self.stock_modules: set[Module] = set()
        self.hook_count = 0
        self.stays_stock = False
        """Whether the layers that were stock at the start are so in this call."""
        self.past_attention = False
        """Whether the current layer has finished its attention."""
        self.watched_cache: Any = None
        self.cache_watch = undo.enter_context(ExitStack())

    def attach(self, whole: Any, text: Any) -> None:
        session, base = self.session, whole.base_model
        parameters = list(inspect.signature(type(base).forward).parameters)[1:]

        def begin(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            session.attention = str(text._attn_implementation)
            session.begin_call(
                dict(zip(parameters, arguments, strict=False)) | options, _cache_among(arguments, options)
            )
            no_new_hook = RemovableHandle.next_id == self.hook_count
            self.stays_stock = no_new_hook and session.attention == "sdpa" and not torch.is_grad_enabled()

        def end(output: Any) -> None:
            self.watch_cache(None)
            session.end_call()

        layers = base.get_submodule(self.layout.layers)
        self.attach_attention_functions({self.attach_layer(index, layer) for index, layer in enumerate(layers)})
        self.tap(base, self.layout.final_norm, "", "final_norm", None, None)
        self.watch(base, begin, end)
        if whole is not base and whole.get_output_embeddings() is not None:
            handle = whole.register_forward_hook(
                lambda _, given, options, output: session.record_logits(output, options), with_kwargs=True
            )
            self.undo.callback(handle.remove)
        self.hook_count = RemovableHandle.next_id

    def attach_layer(self, index: int, layer: Any) -> Module:
        holding = self.holding
        attention: Module = getattr(layer, self.layout.attention)
        if code := stock_code(layer):
            self.stock_modules.update(layer.modules())

        def enter(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if index == 0:
                holding.hold("embed", _first(arguments, options))
            holding.begin_layer(index, code if self.stays_stock else None)
            self.past_attention = False

        def leave(output: Any) -> None:
            holding.hold("out", _main(output))
            self.session.end_layer()

        for late, taps in ((False, self.layout.attention_taps), (True, self.layout.feed_forward_taps)):
            for tap in taps:
                self.tap(layer, *tap, index, late)
        self.attach_attention(attention)
        if experts := dict(layer.named_modules()).get("mlp.experts"):
            self.watch(experts, self.hold_choice, None)
        self.watch(layer, enter, leave)
        return attention

    def attach_attention(self, attention: Any) -> None:
        def enter(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            cache = self.session.cache = _cache_among(arguments, options)
            if cache is not self.watched_cache and self.layout.rotary:
                self.watch_cache(cache)

        def leave(output: Any) -> None:
            self.holding.hold("attn_out", _main(output))
            self.past_attention = True

        self.watch(attention, enter, leave)
        if getattr(attention, "reorder_and_upcast_attn", False):  # GPT-2's own path, which no registry knows
            watched = partial(watch_attention, self.session, False, attention._upcast_and_reordered_attn)
            _shadow(attention, "_upcast_and_reordered_attn", watched, self.undo)

    def watch_cache(self, cache: Any) -> None:
        """See the keys on their way in. Between calls the cache is as it was, since the caller may copy it."""
        self.cache_watch.close()
        self.watched_cache = cache
        if cache is None:
            return
        update = cache.update

        def watched(key_states: Tensor, *rest: Any, **named: Any) -> Any:
            if self.holding.layer is not None and not self.past_attention:
                self.holding.hold("k_rope", key_states)
            return update(key_states, *rest, **named)

        _shadow(cache, "update", watched, self.cache_watch)

    def attach_attention_functions(self, attentions: set[Module]) -> None:
        """Wrap whichever function the model looks up, be it stock, registered or patched."""
        look_up = ALL_ATTENTION_FUNCTIONS.get_interface

        def watched(function: Callable[..., Any], module: Module, *arguments: Any, **options: Any) -> Any:
            if module not in attentions:  # the registry serves every model in the process
                return function(module, *arguments, **options)
            return watch_attention(self.session, self.layout.rotary, partial(function, module), *arguments, **options)

        def replacement(*arguments: Any, **options: Any) -> Callable[..., Any]:
            return partial(watched, look_up(*arguments, **options))

        _shadow(ALL_ATTENTION_FUNCTIONS, "get_interface", replacement, self.undo)

    def hold_choice(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """The ids and the weights that the experts are given, after their input."""
        tensors = [each for each in (*arguments, *options.values()) if isinstance(each, Tensor)]
        for each in tensors[1:3]:
            self.holding.hold("expert_weights" if each.is_floating_point() else "experts", each)

    def tap(
        self, owner: Module, name: str, input_role: str, output_role: str, layer: int | None, late: bool | None
    ) -> None:
        """One module object may serve in several places, so a tap listens only during its own half of its layer."""
        try:
            module = owner.get_submodule(name)
        except AttributeError:
            return  # this architecture has none, or the user fused it away
        holding = self.holding

        def take_input(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            if holding.layer == layer and (late is None or late == self.past_attention):
                holding.hold(input_role, _first(arguments, options), replace=False)

        def take_output(output: Any) -> None:
            if holding.layer == layer and (late is None or late == self.past_attention):
                holding.hold(output_role, _main(output))

        self.watch(module, take_input if input_role else None, take_output if output_role else None)

    def watch(self, module: Module, before: Before | None, after: After | None) -> None:
        if module in self.stock_modules:  # it has no hooks to come after, and a hook slows the call down
            _shadow(module, "forward", _surrounded(module.forward, before, after), self.undo)
            return
        if before:
            handle = module.register_forward_pre_hook(
                lambda _, given, options: before(given, options), with_kwargs=True
            )
            self.undo.callback(handle.remove)
        if after:
            self.undo.callback(module.register_forward_hook(lambda _, given, output: after(output)).remove)


def _surrounded(forward: Callable[..., Any], before: Before | None, after: After | None) -> Callable[..., Any]:
    def surrounded(*arguments: Any, **options: Any) -> Any:
        if before:
            before(arguments, options)
        output = forward(*arguments, **options)
        if after:
            after(output)
        return output

    return surrounded


def _shadow(owner: object, method: str, replacement: Callable[..., Any], undo: ExitStack) -> None:
    """Replace a method on one object. `mock.patch` is too slow to run in every call."""
    own = vars(owner)
    undo.callback(partial(own.__setitem__, method, own[method]) if method in own else partial(own.pop, method))
    own[method] = replacement


def _first(arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    if arguments and isinstance(arguments[0], Tensor):
        return arguments[0]
    return next(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))


def _main(output: Any) -> Tensor:
    tensor: Tensor = output[0] if isinstance(output, tuple) else output
    return tensor


def _cache_among(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """By type, since the name of the argument has changed between releases."""
    return next((each for each in (*arguments, *options.values()) if isinstance(each, Cache)), None)
