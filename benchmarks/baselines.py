"""The scripts that a user would write without layerdiff. Each runs as a process of its own."""

FORWARD_ONLY = """
import sys
import torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
with torch.inference_mode():
    model(torch.tensor([[int(token) for token in sys.argv[3].split(",")]]))
"""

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

DEQUANTISE = """
import sys, gguf

for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    gguf.dequantize(tensor.data, tensor.tensor_type)
"""

NUMPY_DIFF = """
import sys
import numpy as np
first, second = np.load(sys.argv[1]), np.load(sys.argv[2])
for name in first.files:
    a, b = first[name], second[name]
    difference = np.abs(a - b)
    l2 = np.linalg.norm(difference)
    print(name, l2, difference.max(), l2 / np.linalg.norm(b), np.allclose(a, b, atol=1e-5))
"""
# diff also gives each side's minimum, maximum and mean, and the mean difference.
SAME_FIGURES = NUMPY_DIFF + "    print(a.min(), a.max(), a.mean(), b.min(), b.max(), b.mean(), difference.mean())"
POLYGRAPHY = """
import sys
import numpy as np
from polygraphy.comparator import Comparator, IterationResult, RunResults
results = RunResults([(path, [IterationResult(dict(np.load(path)))]) for path in sys.argv[1:]])
sys.exit(not Comparator.compare_accuracy(results))
"""

STATISTICS = """
import sys, numpy as np

for name, values in np.load(sys.argv[1]).items():
    print(name, values.shape, values.min(), values.max(), values.mean(), values.std(), np.isnan(values).sum())
"""
TO_SAFETENSORS = "import sys, numpy, safetensors.numpy as s; s.save_file(dict(numpy.load(sys.argv[1])), sys.argv[2])"
GENERATE = """
import sys, transformers

transformers.pipeline("text-generation", sys.argv[1])("Once", min_new_tokens=(n := int(sys.argv[2])), max_new_tokens=n)
"""
