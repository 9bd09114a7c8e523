"""How much a full capture slows a forward pass on a GPU: Qwen2.5-0.5B's shape, bfloat16, 2,048 tokens.

python benchmarks/gpu_capture.py
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

import layerdiff

TOKENS = 2048
ROUNDS = 7


def timed(work: Callable[[], object]) -> float:
    """Milliseconds until the device has finished too."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    config = transformers.Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=151936,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (1, TOKENS))

    def forward() -> None:
        model(ids)

    def copy_to_host(module: object, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            output.cpu()

    def captured(folder: str) -> tuple[float, float, float]:
        """A plain pass, a captured one, and its drain."""
        shutil.rmtree(folder)
        for _ in range(5):  # the clocks and caches have gone cold during the drain
            forward()
        plain = timed(forward)
        with ExitStack() as capture:
            capture.enter_context(layerdiff.capture_model(model, folder))
            return plain, timed(forward), timed(capture.close)

    with tempfile.TemporaryDirectory() as folder:
        rounds = [captured(folder) for _ in range(ROUNDS + 1)]
        times = dict(zip(("plain", "captured", "drain afterwards"), zip(*rounds, strict=True), strict=True))
        count, size = len(layerdiff.read_trace(folder).records), (Path(folder) / "data.bin").stat().st_size
        for layer in model.model.layers:  # a layer with a hook might overwrite its tensors
            layer.mlp.register_forward_hook(lambda *_: None)
        times["copying all"] = [captured(folder)[1] for _ in range(4)]
    for module in model.modules():
        module.register_forward_hook(copy_to_host)
    times["blocking hooks"] = [timed(forward) for _ in range(4)]

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{count} tensors, {size / 1e9:.2f} GB")
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    for name, (first, *rest) in times.items():
        print(f"{name:17} median {medians[name]:7.1f} ms ({min(rest):.1f} to {max(rest):.1f}); first run {first:.1f}")
    print(f"captured / plain: {medians['captured'] / medians['plain']:.2f}")


if __name__ == "__main__":
    main()
