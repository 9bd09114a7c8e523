"""A model's settings, read so that none that changes the maths can go unnoticed."""

import math
from collections.abc import Mapping
from typing import Any

from layerdiff.errors import InputError

_INERT = frozenset(
    [
        "architectures",
        "model_type",
        "transformers_version",
        "torch_dtype",
        "dtype",
        "use_cache",
        "initializer_range",
        "pretraining_tp",
        "is_llama_config",
        "transformers.js_config",
        "task_specific_params",
        "auto_map",
        "id2label",
        "label2id",
        "problem_type",
        "num_labels",
        "output_attentions",
        "output_hidden_states",
        "output_past",
        "output_scores",
        "return_dict",
        "return_dict_in_generate",
        "torchscript",
        "use_bfloat16",
        "tf_legacy_loss",
        "gradient_checkpointing",
        "chunk_size_feed_forward",
        "attn_implementation",
        "experts_implementation",
        "tokenizer_class",
        "finetuning_task",
        "prefix",
        "n_ctx",
        "n_special",
        "predict_special_tokens",
        "reorder_and_upcast_attn",
        "is_decoder",
        "tie_encoder_decoder",
        "max_length",
        "min_length",
        "do_sample",
        "early_stopping",
        "num_beams",
        "num_beam_groups",
        "diversity_penalty",
        "temperature",
        "top_k",
        "top_p",
        "typical_p",
        "repetition_penalty",
        "length_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "bad_words_ids",
        "num_return_sequences",
        "remove_invalid_values",
        "exponential_decay_length_penalty",
        "suppress_tokens",
        "begin_suppress_tokens",
        "cache_implementation",
        "name_or_path",
        "model_name",
        "max_sequence_length",
        "model_max_length",
        "seq_length",
    ]
)
_INERT_STARTS = ("_", "summary_", "unsloth")
_INERT_ENDS = ("_token_id", "_pdrop", "_dropout", "_version")


def is_inert(key: str) -> bool:
    """Whether a setting is known to leave the forward pass alone."""
    return key in _INERT or key.startswith(_INERT_STARTS) or key.endswith(_INERT_ENDS)


class UnsupportedSetting(InputError):
    def __init__(self, origin: str, setting: str) -> None:
        super().__init__(
            f"{origin} sets {setting}, which layerdiff's graph does not implement. "
            "If it does not change the forward pass, remove it from a copy of the config."
        )
        self.setting = setting


class Config:
    """Settings under their Hugging Face names. It remembers which ones were read."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = dict(values)
        self.origin = origin
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.values.get(key, default)

    def assume(self, **defaults: Any) -> None:
        """An architecture's values for the settings that the file leaves out."""
        self.values = defaults | self.values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        value = default if value is None else value
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise InputError(f"{self.origin}: {key} is {value!r}, where a number is needed. Correct the config.")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise InputError(f"{self.origin}: {key} is 0, where a positive number is needed. Correct the config.")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value < 1 or value != int(value):
            raise InputError(f"{self.origin}: {key} is {value:g}, where a count is needed. Correct the config.")
        return int(value)

    def require(self, key: str, expected: Any) -> None:
        """Refuse any other value than the one that the graph implements."""
        if self.get(key) not in (None, expected):
            raise self.refusal(key)

    def refusal(self, key: str) -> InputError:
        return UnsupportedSetting(self.origin, f"{key} = {self.values.get(key)!r}")

    def refuse_unread(self) -> None:
        """A setting that is neither read nor known to be inert could change the maths, unless it is switched off."""
        for key, value in self.values.items():
            if not is_inert(key) and key not in self._read and value not in (None, False, {}, []):
                raise self.refusal(key)
