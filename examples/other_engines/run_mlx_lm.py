"""Runs a model in mlx-lm's own code, and records what each of its modules returns.

    layerdiff check --model MODEL -- python run_mlx_lm.py MODEL [--fault]

With --fault, RoPE turns neighbouring dimensions, which mlx-lm calls traditional.
"""

import os
import sys
from pathlib import Path

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from layerdiff import Recorder


def record_outputs(recorder: Recorder, name: str, module: nn.Module) -> None:
    """MLX has no hooks, so the module gets a class of its own."""

    class Recorded(type(module)):
        def __call__(self, *arguments: object, **options: object) -> mx.array:
            result = super().__call__(*arguments, **options)
            recorder.record(name or "logits", result)
            return result

    module.__class__ = Recorded


def main(name: str, *options: str) -> None:
    folder = name if os.path.isdir(name) else snapshot_download(name, allow_patterns=["config.json", "*.safetensors"])
    model, _ = load_model(Path(folder), model_config={"rope_traditional": "--fault" in options})
    cache = make_prompt_cache(model)
    with Recorder() as recorder:
        for path, module in model.named_modules():
            record_outputs(recorder, path, module)
        for call in os.environ["LAYERDIFF_TOKENS"].split(";"):
            ids = [int(each) for each in call.split(",")]
            recorder.begin_call(ids)
            model(mx.array([ids]), cache=cache)


if __name__ == "__main__":
    main(*sys.argv[1:])
