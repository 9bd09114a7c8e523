"""Time and peak memory of `layerdiff check` against the script that a user would write, as whole processes.

python benchmarks/check_speed.py [--model M] [--length 48] [--repeats 5]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from processes import LAYERDIFF, measure

# Load transformers, hook the modules, subtract. It gets the trace as an .npz file, the form that suits it best.
BY_HAND = """
import sys
import numpy as np, torch, transformers

dump = np.load(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32)
roles = {"input_layernorm": "attn_norm", "self_attn.q_proj": "q", "self_attn.k_proj": "k", "self_attn.v_proj": "v",
         "self_attn.o_proj": "attn_out", "post_attention_layernorm": "ffn_norm", "mlp.gate_proj": "ffn_gate",
         "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_out", "": "out"}
modules = {"embed": model.model.embed_tokens, "final_norm": model.model.norm, "logits": model.lm_head}
for index, layer in enumerate(model.model.layers):
    modules |= {f"layers.{index}.{role}": layer.get_submodule(name) for name, role in roles.items()}
seen = {}
for name, module in modules.items():
    module.register_forward_hook(lambda _, given, output, name=name: seen.update({name: output[0].numpy()}))
with torch.inference_mode():
    model(torch.tensor(dump["tokens"])[None])
for name, values in seen.items():
    print(name, np.abs(values - dump[name]).max())
"""

TO_NPZ = """
import sys
import numpy as np, layerdiff

trace = layerdiff.read_trace(sys.argv[1])
names = dict.fromkeys(each.name for each in trace.records if len(each.shape) == 2)
arrays = {name: np.concatenate([each.load() for each in trace.records if each.name == name]) for name in names}
np.savez(sys.argv[2], tokens=np.concatenate(trace.calls), **arrays)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--length", default="48")
    parser.add_argument("--attention", default="eager", help="eager also records scores and probs")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace, dump = Path(folder, "trace"), Path(folder, "dump.npz")
        settings = ["--dtype", "float32", "--attention", arguments.attention, "--length", arguments.length]
        measure([*LAYERDIFF, "capture", "--engine", "transformers", "--model", arguments.model, "-o", trace, *settings])
        measure([sys.executable, "-c", TO_NPZ, trace, dump])
        os.environ["HF_HUB_OFFLINE"] = "1"  # neither side waits for the network
        commands = {
            "by hand": [sys.executable, "-c", BY_HAND, dump, arguments.model],
            "layerdiff check": [*LAYERDIFF, "check", trace, "--model", arguments.model],
        }
        # They take turns, and the first round only warms the file cache.
        rounds = [[measure(command) for command in commands.values()] for _ in range(arguments.repeats + 1)][1:]
    medians = []
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, megabytes = zip(*runs, strict=True)
        medians.append((statistics.median(seconds), statistics.median(megabytes)))
        print(f"{name:16} {medians[-1][0]:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) {medians[-1][1]:6.0f} MB")
    time_ratio, memory_ratio = (ours / theirs for theirs, ours in zip(*medians, strict=True))
    print(f"ratio of medians: time {time_ratio:.2f} (aim: 0.33 at most), memory {memory_ratio:.2f} (aim: 0.5 at most)")


if __name__ == "__main__":
    main()
