"""The faults that are no edit to a graph: those of tokens, ranks, samplers, servers, files and captures.

No search tries them. Each is found by a check of its own, which words the particular case.
"""

from dataclasses import dataclass
from typing import Any

from layerdiff.finding import Cause, Status


@dataclass(frozen=True)
class Description:
    id: str
    explanation: str
    needs: str
    fix: str

    @property
    def kind(self) -> str:
        return self.id.partition(".")[0]

    def cause(self, detail: str = "", status: Status = "reproduced", **params: Any) -> Cause:
        does = f"{self.explanation}: {detail}" if detail else self.explanation
        return Cause(self.kind, self.id, status, params, does, self.needs, self.fix)


_OWN_IDS = "the ids that the model's tokenizer gives"
_AGAIN = "convert the model again from the original's files"
_OWN_VALUES = "the values that the engine computed"

_TABLE = (
    (
        "missing_or_extra_op.all_reduce",
        "An all-reduce is missing, so each rank goes on with its own partial sum",
        "the partial results of all ranks, added up",
        "all-reduce the result, and wait for that to finish, before anything reads it",
    ),
    ("tokens.bos_missing", "The ids lack the leading BOS token", _OWN_IDS, "put BOS before the first token"),
    (
        "tokens.bos_doubled",
        "The ids start with BOS more than once",
        _OWN_IDS,
        "add no BOS to text that already starts with it, as the output of a chat template does",
    ),
    (
        "tokens.bos_unwanted",
        "The ids start with a BOS token that this model does not want",
        _OWN_IDS,
        "add no BOS for this model",
    ),
    ("tokens.eos_missing", "The ids lack the closing EOS token", _OWN_IDS, "put EOS after the last token"),
    (
        "tokens.eos_unwanted",
        "The ids end with an EOS token that this model does not want",
        _OWN_IDS,
        "add no EOS to a prompt",
    ),
    ("tokens.bos_id", "Another token serves as BOS", "the original's BOS id", "set bos_token_id as the original does"),
    ("tokens.eos_id", "Another token serves as EOS", "the original's EOS id", "set eos_token_id as the original does"),
    (
        "tokens.special_split",
        "Special tokens are split into pieces, like ordinary text",
        _OWN_IDS,
        "match special tokens whole, before the pre-tokeniser and the merges",
    ),
    (
        "tokens.boundaries",
        "The same text is cut into other tokens",
        _OWN_IDS,
        "use the model's own pre-tokeniser pattern, and apply the merges in order of rank",
    ),
    (
        "tokens.spaces",
        "The ids spell the same text with other white space",
        _OWN_IDS,
        "check the space that the tokenizer puts before a text and after special tokens, and any trimming",
    ),
    ("tokens.vocabulary", "Some ids stand for other text", "the original's vocabulary", _AGAIN),
    ("tokens.merges", "The merges are others, or in another order", "the original's merges, in their order", _AGAIN),
    (
        "tokens.template",
        "A chat becomes another prompt than the model's template makes",
        "the prompts of the model's own chat template",
        "use the chat template from the model's files",
    ),
    (
        "tokens.undecoded",
        "Replies hold the vocabulary's own spelling of tokens, such as Ġ or ▁ for a space",
        "the text that the tokenizer's decoder gives",
        "run the tokenizer's decoder on the tokens: map each character back to its byte, then read UTF-8",
    ),
    (
        "tokens.broken_characters",
        "A character that spans several tokens comes out broken",
        "whole characters",
        "join the bytes of the tokens before reading UTF-8, and hold an incomplete character back",
    ),
    (
        "sampling.temperature",
        "Probabilities are at another temperature than was asked for",
        "the logits divided by the temperature, once",
        "divide the logits by the temperature once, and record token_probs before that",
    ),
    (
        "sampling.temperature_ignored",
        "The temperature has no effect",
        "the logits divided by the temperature, and the likeliest token at 0",
        "pass the request's temperature on to the sampler",
    ),
    (
        "sampling.top_k_ignored",
        "Top-k has no effect",
        "only the k likeliest tokens",
        "pass the request's top_k on to the sampler",
    ),
    (
        "sampling.top_p_ignored",
        "Top-p has no effect",
        "only the fewest likeliest tokens whose probabilities reach p",
        "pass the request's top_p on to the sampler, and sum probabilities, not logits",
    ),
    (
        "sampling.min_p_ignored",
        "Min-p has no effect",
        "only the tokens that are at least p times as likely as the likeliest",
        "pass the request's min_p on to the sampler, and compare probabilities, not logits",
    ),
    (
        "sampling.repetition_penalty_ignored",
        "The repetition penalty has no effect",
        "positive logits of seen tokens divided by the penalty, and the others multiplied",
        "pass the request's penalty, and the tokens so far, on to the sampler",
    ),
    (
        "sampling.always_greedy",
        "The likeliest token is taken at any temperature",
        "a random draw wherever the temperature is above 0",
        "draw from the probabilities, and take the largest logit only at temperature 0",
    ),
    (
        "sampling.seed_ignored",
        "The seed has no effect",
        "the same draws for the same seed, and others for another",
        "give each request a generator of its own, seeded from the request",
    ),
    (
        "sampling.stop_ignored",
        "Text goes on past a stop string",
        "a reply that ends before its first stop string",
        "search the decoded text, not single tokens, for each stop string after every token",
    ),
    (
        "sampling.length_ignored",
        "A reply has more tokens than were asked for",
        "at most max_tokens tokens",
        "count the token that the prefill gives too, and stop when the count reaches the limit",
    ),
    (
        "sampling.canned",
        "The reply is a fixed text, not one drawn from the model",
        "text that is sampled from the model's probabilities",
        "remove the stub or the cache of replies, and run the model",
    ),
    (
        "cache.earlier_request",
        "A reply depends on the request before it",
        "the same probabilities, whatever came before",
        "reset the cache's length and the positions for each request, and reuse only a prefix whose ids match",
    ),
    (
        "cache.concurrent_requests",
        "A reply depends on the requests that run beside it",
        "the same probabilities, alone or in a batch",
        "give each request its own cache, positions and mask within a batch",
    ),
    ("missing_or_extra_op.layers", "The file has another number of layers", "the original's layers", _AGAIN),
    ("weight_layout.shape", "A tensor has another shape", "the original's shape", "write it with the original's shape"),
    (
        "weight_layout.columns",
        "A weight has its columns in another order",
        "the original's order",
        "keep the order of the columns",
    ),
    (
        "weight_source.missing",
        "A tensor of the original is missing",
        "the tensor",
        "add it to the converter's map of names",
    ),
    (
        "weight_source.extra",
        "The file holds tensors that the model does not read",
        "no such tensor",
        "rename or remove them",
    ),
    (
        "weight_source.other",
        "A weight holds other values, of unknown origin",
        "the model's weight",
        "check that both sides loaded the same file",
    ),
    (
        "capture.aliased",
        "The dump holds identical values under different names",
        _OWN_VALUES,
        "copy each tensor when it is computed, and keep no pointer to a buffer that the engine reuses",
    ),
    (
        "capture.other_prompt",
        "The trace is of another prompt",
        "the same tokens on both sides",
        "record it again on this input, or check it on the ids that it shows",
    ),
    (
        "capture.pointers",
        "The dump holds memory addresses in place of some values",
        _OWN_VALUES,
        "copy the tensor once it is computed, before its buffer is freed or reused",
    ),
    (
        "capture.halves_as_floats",
        "The dump holds pairs of 16-bit values, read as float32",
        _OWN_VALUES,
        "record these tensors as float16 or bfloat16, or convert them before writing",
    ),
    (
        "capture.garbage",
        "The dump holds random bytes in place of values",
        _OWN_VALUES,
        "check the logger's pointer, offset and type, and that it copies device memory to the host first",
    ),
)

DESCRIBED = {row[0]: Description(*row) for row in _TABLE}
