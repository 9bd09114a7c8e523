"""Exports a transformers model, with its cache, as optimum and transformers.js lay it out.

    python export_onnx.py MODEL OUTPUT.onnx [--fault]
    layerdiff check --engine onnx --onnx OUTPUT.onnx --model MODEL

Its mask has no sliding window. With --fault the exporter takes the default RoPE base, 10,000, for the model's own.
"""

import sys

import torch
import transformers


class Decoder(torch.nn.Module):
    """The cache goes in and out as plain tensors."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        # Made here, since the model's own code for the mask takes decisions that an export would freeze.
        visible = (torch.arange(mask.shape[1]) <= positions[:, None, :, None]) & (mask[:, None, None] > 0)
        added = torch.where(visible, 0.0, torch.finfo(self.model.dtype).min).to(self.model.dtype)
        logits = self.model(ids, attention_mask=added, position_ids=positions, cache=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def export(model: transformers.PreTrainedModel, path: str, past_length: int | None = 2) -> None:
    """With no `past_length`, the graph returns a cache but takes none."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    pasts = [f"past_key_values.{part}" for part in parts if past_length]
    presents, start = [f"present.{part}" for part in parts], past_length or 0
    example = (torch.ones(1, 3).long(), torch.ones(1, start + 3).long(), torch.arange(start, start + 3)[None])
    axes = {name: {1: "tokens"} for name in ("input_ids", "position_ids", "logits")} | {"attention_mask": {1: "all"}}
    torch.onnx.export(
        Decoder(model).eval(),
        (*example, *(torch.zeros(1, heads, start, size, dtype=model.dtype) for _ in pasts)),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *pasts],
        output_names=["logits", *presents],
        dynamic_axes=axes | {name: {2: "past"} for name in pasts} | {name: {2: "all"} for name in presents},
        dynamo=False,
    )


def main(name: str, path: str, *options: str) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    if "--fault" in options:
        config.rope_parameters["rope_theta"] = 10_000.0
    settings = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
    export(transformers.AutoModelForCausalLM.from_pretrained(name, **settings), path)


if __name__ == "__main__":
    main(*sys.argv[1:])
