"""GPT-2 in tinygrad, recorded for `layerdiff diff`.

python gpt2_tinygrad.py TRACE IDS [--wrong-scale]
"""

import sys

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tinygrad import Tensor

from layerdiff import Recorder

LAYERS, HEADS, HEAD_SIZE = 12, 12, 64


def main(trace: str, text: str, *options: str) -> None:
    arrays = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    weights = {name: Tensor(values).realize() for name, values in arrays.items() if not name.endswith(".attn.bias")}
    ids = [int(each) for each in text.split(",")]
    scale = (HEADS * HEAD_SIZE if "--wrong-scale" in options else HEAD_SIZE) ** -0.5
    mask = Tensor.full((len(ids), len(ids)), float("-inf")).triu(1)

    def norm(values: Tensor, name: str) -> Tensor:
        return values.layernorm(eps=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(values: Tensor, name: str) -> Tensor:
        return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def keep(name: str, values: Tensor) -> Tensor:
        values = values.contiguous().realize()
        recorder.record(name, values)
        return values

    with Recorder(trace) as recorder:
        recorder.begin_call(ids)
        stream = keep("embed", Tensor(arrays["wte.weight"][ids] + arrays["wpe.weight"][: len(ids)]))
        for layer in range(LAYERS):
            node, module = f"layers.{layer}", f"h.{layer}"
            fused = linear(keep(f"{node}.attn_norm", norm(stream, f"{module}.ln_1")), f"{module}.attn.c_attn").realize()
            queries, keys, values = (
                keep(f"{node}.{role}", part).reshape(-1, HEADS, HEAD_SIZE).transpose(0, 1)
                for role, part in zip("qkv", fused.chunk(3, dim=1), strict=True)
            )
            mixed = (queries @ keys.transpose(1, 2) * scale + mask).softmax() @ values
            mixed = keep(f"{node}.attn", mixed.transpose(0, 1).flatten(1))
            stream = keep(f"{node}.attn_residual", stream + linear(mixed, f"{module}.attn.c_proj"))
            normal = keep(f"{node}.ffn_norm", norm(stream, f"{module}.ln_2"))
            active = keep(f"{node}.ffn_act", linear(normal, f"{module}.mlp.c_fc").gelu())
            stream = keep(f"{node}.out", stream + linear(active, f"{module}.mlp.c_proj"))
        keep("logits", keep("final_norm", norm(stream, "ln_f"))[-1:] @ weights["wte.weight"].T)


if __name__ == "__main__":
    main(*sys.argv[1:])
