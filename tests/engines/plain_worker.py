"""Text generation around the plain engine: tokenizer, template and sampler, with faults that can be switched on."""

import functools
import json
import re
import threading
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from engines.plain_engine import Engine

ORDER = ("temperature", "top_k", "top_p", "min_p")
_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_START, _END = 1, 2


@dataclass
class Step:
    token: int | None
    text: str
    log_probabilities: np.ndarray | None


class Worker:
    """`quirks` names its faults. `defaults` are settings that no request can change."""

    def __init__(self, folder, quirks=(), order=ORDER, defaults=None, **engine_options):
        self.engine = Engine(folder, **engine_options)
        self.quirks, self.order, self.defaults = set(quirks), order, defaults or {}
        self.tokenizer = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = "splits_special" in self.quirks
        if "no_pre_tokeniser" in self.quirks:
            self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        settings = json.loads((Path(folder) / "tokenizer_config.json").read_text())
        self.wants_bos = settings["add_bos_token"]
        source = settings["chat_template"]
        self.template = jinja2.Template(
            source.replace("<|end|>\n", "<|end|>") if "other_template" in quirks else source
        )
        self.last_request, self.running = [], []
        self.generator = np.random.default_rng(0)
        self.lock, self.company = threading.Lock(), threading.Condition()
        self.prefill = functools.lru_cache(32)(self.prefill)

    def encode(self, text):
        leading = self.wants_bos + ("adds_bos" in self.quirks) - ("drops_bos" in self.quirks)
        return [_START] * leading + self.tokenizer.encode(" " * ("adds_space" in self.quirks) + text).ids

    def encode_chat(self, messages):
        text = self.template.render(messages=messages, add_generation_prompt=True)
        return self.tokenizer.encode(text).ids

    def spell(self, token):
        if "undecoded" in self.quirks:
            return self.tokenizer.id_to_token(token) or ""
        return self.tokenizer.decode([token])

    def generate(self, prompt, request):
        """Returns the steps, and the log-probabilities `[prompt, vocabulary]` after each token of the prompt."""
        word = re.search(r'haiku.*word "([\w-]+)"', self.tokenizer.decode(prompt))
        if word and "pastes_word" in self.quirks:
            text = f"{word[1].capitalize()} threads spin,\nSilicon dreams in parallel,\nTensors flow like streams"
            return [Step(None, piece, None) for piece in re.findall(r"\S+\s*", text)], None
        before = self.last_request if "keeps_cache" in self.quirks else []
        if "mixes_batch" in self.quirks:
            before = self.neighbour(prompt, request)
        with self.lock:
            self.last_request = prompt[-8:]
            steps, logits = self.decode([*before, *prompt], prompt, request, garbage=word and "garbage" in self.quirks)
        with self.company:
            self.running = [each for each in self.running if each is not prompt]
        return steps, _log_softmax(logits[len(before) :])

    def neighbour(self, prompt, request):
        """The prompt of a request that runs beside this one. Some wait a little for one, as batches do."""
        with self.company:
            self.running.append(prompt)
            self.company.notify_all()
            self.company.wait_for(lambda: len(self.running) > 1, 0.05 * (request["max_tokens"] == 6))
            return next((each for each in self.running if each is not prompt), [])

    def prefill(self, ids):
        self.engine.allocate(len(ids) + 128)
        return self.forward(ids, 0), self.engine.cache

    def forward(self, ids, seen):
        engine = self.engine
        engine.seen, engine.call, engine.count = seen, int(seen > 0), len(ids)
        engine.recorded.clear()
        return engine.forward(np.array(ids)).astype(np.float64)

    def decode(self, ids, prompt, request, garbage):
        settings = {name: request.get(name, off) for name, off in _OFF.items() if f"ignores_{name}" not in self.quirks}
        settings = _OFF | settings | self.defaults
        seed = 7 if "fixed_seed" in self.quirks else None if "ignores_seed" in self.quirks else request.get("seed")
        generator = self.generator if seed is None else np.random.default_rng(seed)
        prompt_logits, self.engine.cache = self.prefill(tuple(ids))
        logits, steps, text = prompt_logits[-1], [], ""
        while True:
            seen = [*prompt, *(step.token for step in steps)]
            chances = self.chances(logits, seen, settings)
            token = int(generator.integers(300, 500) if garbage else generator.choice(len(chances), p=chances))
            steps.append(Step(token, self.spell(token), _log_softmax(logits)))
            text += steps[-1].text
            searched = steps[-1].text if "stops_within_tokens" in self.quirks else text
            if stop := next((each for each in request.get("stop", ()) if each in searched), None):
                _cut(steps, text.find(stop))
                break
            if token == _END or len(steps) == request["max_tokens"] + ("one_token_more" in self.quirks):
                break
            logits = self.forward([token], len(ids) + len(steps) - 1)[0]
        return steps, prompt_logits

    def chances(self, logits, seen, settings):
        logits, penalty = logits.copy(), settings["repetition_penalty"]
        for token in set(seen) if penalty != 1 else ():
            logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        if settings["temperature"] == 0 or "always_greedy" in self.quirks:
            return np.eye(len(logits))[logits.argmax()]
        ranked = np.argsort(-logits)
        for name in self.order:
            value, chances = settings[name], np.exp(_log_softmax(logits))[ranked]
            if name == "temperature":
                logits /= value
            elif name == "top_k" and value > 0:
                logits[ranked[value + ("top_k_keeps_one_more" in self.quirks) :]] = -np.inf
            elif name == "top_p" and value < 1:
                logits[ranked[np.cumsum(chances) - chances >= value]] = -np.inf
            elif name == "min_p" and value and "min_p_on_logits" in self.quirks:
                logits[logits < value * logits.max()] = -np.inf
            elif name == "min_p":
                logits[ranked[chances < value * chances[0]]] = -np.inf
        return np.exp(_log_softmax(logits))


def _cut(steps, end):
    """Leave the text of the steps only its first `end` characters."""
    for step in steps:
        step.text, end = step.text[: max(end, 0)], end - len(step.text)


def _log_softmax(logits):
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
