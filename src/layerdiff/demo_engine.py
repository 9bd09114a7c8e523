"""A small Llama engine with three bugs that real engines have had. It shares no code with layerdiff.

It shows all that an engine must do to be checked: run LAYERDIFF_TOKENS, and save its tensors at LAYERDIFF_TRACE.
"""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

FAULTS = {"epsilon": "norm", "rope": "rope_pairing", "heads": "head_mapping"}  # each switch, and its kind of fault


def read_weights(path: Path) -> dict[str, Array]:
    """A safetensors file of bfloat16 or float32, as float32."""
    weights = {}
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(start - 8))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        first, last = entry["data_offsets"]
        raw = np.fromfile(path, np.uint8, last - first, offset=start + first)
        bits = raw.view({"BF16": "u2", "F32": "u4"}[entry["dtype"]])
        wide = np.left_shift(bits, 32 - 8 * bits.itemsize, dtype=np.uint32)
        weights[name.removeprefix("model.").removesuffix(".weight")] = wide.view(np.float32).reshape(entry["shape"])
    return weights


class Engine:
    def __init__(self, folder: Path, bugs: set[str]) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = read_weights(folder / "model.safetensors")
        self.bugs = bugs
        self.heads, self.kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        self.head_size = self.config["hidden_size"] // self.heads
        self.cache: dict[str, list[Array]] = defaultdict(list)
        self.dump: dict[str, list[Array]] = defaultdict(list)
        self.length = 0

    def keep(self, name: str, values: Array) -> Array:
        self.dump[name].append(values.reshape(len(values), -1).copy())
        return values

    def norm(self, values: Array, weight: str) -> Array:
        epsilon = 1e-6 if "epsilon" in self.bugs else self.config["rms_norm_eps"]  # bug: Llama 1's value, hard-coded
        return np.asarray(values / np.sqrt(np.mean(values**2, -1, keepdims=True) + epsilon) * self.weights[weight])

    def rope(self, values: Array, positions: Array) -> Array:
        """`[tokens, heads, head size]`"""
        half = self.head_size // 2
        base = self.config.get("rope_parameters", self.config)["rope_theta"]
        angles = positions[:, None, None] * base ** (-np.arange(half) / half)
        first, second = np.arange(half), np.arange(half) + half
        if "rope" in self.bugs:  # bug: the pairs of the RoPE paper, on weights that are laid out for halves
            first, second = 2 * first, 2 * first + 1
        turned = np.empty_like(values)
        turned[..., first] = values[..., first] * np.cos(angles) - values[..., second] * np.sin(angles)
        turned[..., second] = values[..., second] * np.cos(angles) + values[..., first] * np.sin(angles)
        return turned

    def attention(self, layer: str, inputs: Array, positions: Array) -> Array:
        def project(role: str) -> Array:
            values = self.keep(f"{layer}.{role}", inputs @ self.weights[f"{layer}.self_attn.{role}_proj"].T)
            return values.reshape(len(inputs), -1, self.head_size)

        queries = self.keep(f"{layer}.q_rope", self.rope(project("q"), positions))
        self.cache[f"{layer}.k"].append(self.keep(f"{layer}.k_rope", self.rope(project("k"), positions)))
        self.cache[f"{layer}.v"].append(project("v"))
        shared = np.arange(self.heads) // (self.heads // self.kv_heads)
        if "heads" in self.bugs:  # bug: tile where the model repeats
            shared = np.arange(self.heads) % self.kv_heads
        keys, values = (np.concatenate(self.cache[f"{layer}.{role}"])[:, shared] for role in "kv")
        scores = np.einsum("qhd,khd->hqk", queries, keys) * self.head_size**-0.5
        scores[:, np.arange(len(keys)) > positions[:, None]] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values)
        mixed = self.keep(f"{layer}.attn", mixed.reshape(len(inputs), -1))
        return self.keep(f"{layer}.attn_out", mixed @ self.weights[f"{layer}.self_attn.o_proj"].T)

    def feed_forward(self, layer: str, inputs: Array) -> Array:
        gate = self.keep(f"{layer}.ffn_gate", inputs @ self.weights[f"{layer}.mlp.gate_proj"].T)
        up = self.keep(f"{layer}.ffn_up", inputs @ self.weights[f"{layer}.mlp.up_proj"].T)
        active = self.keep(f"{layer}.ffn_act", gate / (1 + np.exp(-gate)) * up)
        return self.keep(f"{layer}.ffn_out", active @ self.weights[f"{layer}.mlp.down_proj"].T)

    def forward(self, ids: list[int]) -> Array:
        """The logits of the last token."""
        positions = self.length + np.arange(len(ids))
        self.length += len(ids)
        hidden = self.keep("embed", self.weights["embed_tokens"][ids])
        for layer in (f"layers.{index}" for index in range(self.config["num_hidden_layers"])):
            normal = self.keep(f"{layer}.attn_norm", self.norm(hidden, f"{layer}.input_layernorm"))
            hidden = self.keep(f"{layer}.attn_residual", hidden + self.attention(layer, normal, positions))
            normal = self.keep(f"{layer}.ffn_norm", self.norm(hidden, f"{layer}.post_attention_layernorm"))
            hidden = self.keep(f"{layer}.out", hidden + self.feed_forward(layer, normal))
        normal = self.keep("final_norm", self.norm(hidden, "norm"))
        return self.keep("logits", normal[-1:] @ self.weights.get("lm_head", self.weights["embed_tokens"]).T)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model folder, or the id of a downloaded model")
    parser.add_argument("--mend", action="append", default=[], choices=FAULTS, help="switch a bug off")
    arguments = parser.parse_args()
    if not {"LAYERDIFF_TOKENS", "LAYERDIFF_TRACE"} <= os.environ.keys():
        parser.error("run this through: layerdiff check --model MODEL -- COMMAND")
    folder = Path(arguments.model)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        folder = Path(hf_hub_download(arguments.model, "config.json", local_files_only=True)).parent
    engine = Engine(folder, FAULTS.keys() - set(arguments.mend))
    calls = [[int(token) for token in call.split(",")] for call in os.environ["LAYERDIFF_TOKENS"].split(";")]
    for ids in calls:
        engine.forward(ids)
    tensors: dict[str, Any] = {name: np.concatenate(parts) for name, parts in engine.dump.items()}
    steps = np.repeat(np.arange(len(calls)), [len(ids) for ids in calls])
    np.savez(os.environ["LAYERDIFF_TRACE"], tokens=np.concatenate(calls), steps=steps, **tensors)


if __name__ == "__main__":
    main()
