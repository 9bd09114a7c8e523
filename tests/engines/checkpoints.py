"""Model files, read once and keyed by (layer, role, part): (3, "q", "bias"), (None, "embed", "weight")."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import safetensors

from engines.blocks import BLOCK_BYTES, Blocks
from engines.rotary import neighbour_order
from engines.settings import Settings, read_settings

_STORED_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# Each role's names in Llama-like checkpoints, GPT-2 checkpoints and GGUF files.
_NAMES = {
    "embed": ("embed_tokens", "wte", "token_embd"),
    "position": ("wpe", "position_embd"),
    "attn_norm": ("input_layernorm", "ln_1", "attn_norm"),
    "qkv": ("attn.c_attn", "attn_qkv"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "attn_out": ("self_attn.o_proj", "attn.c_proj", "attn_output"),
    "ffn_norm": ("post_attention_layernorm", "ln_2", "ffn_norm"),
    "ffn_gate": ("mlp.gate_proj", "ffn_gate"),
    "ffn_up": ("mlp.up_proj", "mlp.c_fc", "ffn_up"),
    "ffn_out": ("mlp.down_proj", "mlp.c_proj", "ffn_down"),
    "final_norm": ("norm", "ln_f", "output_norm"),
    "logits": ("lm_head", "output"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_NAME_PATTERN = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h|blk)\.(\d+)\.)?(.+)\.(weight|bias)")


@dataclass
class Checkpoint:
    model: Settings
    tensors: dict  # float32 arrays or Blocks; matrices are [out, in], with Q and K rows in Hugging Face order
    decoded: dict = field(default_factory=dict)  # the tensors in each working type, shared by all engines

    @property
    def block_type(self):
        """The GGUF block format of the matrices, or None."""
        return getattr(self.tensors[0, "q", "weight"], "type_name", None)


def open_checkpoint(folder, gguf_path=None):
    """The model in `folder`, with the weights of `gguf_path` if that is given."""
    files = [Path(gguf_path)] if gguf_path else sorted(Path(folder).glob("*.safetensors"))
    # Tests rewrite files, so the times of writing are part of the cache's key.
    times = tuple(file.stat().st_mtime_ns for file in [Path(folder) / "config.json", *files])
    return _open_checkpoint(Path(folder), gguf_path and Path(gguf_path), times)


@functools.lru_cache(maxsize=8)
def _open_checkpoint(folder, gguf_path, _times):
    model = read_settings(folder)
    tensors = {}
    for name, values in (_read_gguf(gguf_path) if gguf_path else read_safetensors(folder)).items():
        match = _NAME_PATTERN.fullmatch(name)
        if not match or match[2] not in _ROLES:
            continue
        layer, role, part = match[1] and int(match[1]), _ROLES[match[2]], match[3]
        if ".c_" in name:  # GPT-2's Conv1D stores [in, out]
            values = np.ascontiguousarray(values.T)
        if gguf_path and role in ("q", "k") and model.family in ("llama", "mistral"):
            values = values[np.argsort(neighbour_order(len(values), model.head_size))]
        if role == "qkv":
            for index, projection in enumerate("qkv"):
                tensors[layer, projection, part] = values[index * model.width : (index + 1) * model.width]
        else:
            tensors[layer, role, part] = values
    tensors.setdefault((None, "logits", "weight"), tensors[None, "embed", "weight"])
    return Checkpoint(model, tensors)


def read_safetensors(folder):
    """Every floating-point tensor in the folder, as float32, under its name in the file."""
    return {
        name: np.frombuffer(entry["data"], _STORED_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        .astype(np.float32, copy=False)
        for file in sorted(Path(folder).glob("*.safetensors"))
        for name, entry in sorted(safetensors.deserialize(file.read_bytes()))
        if entry["dtype"] in _STORED_TYPES
    }


def _read_gguf(path):
    shards = sorted(path.parent.glob(path.name.replace("-00001-of-", "-?????-of-")))
    tensors = {}
    for tensor in (tensor for shard in shards for tensor in gguf.GGUFReader(shard).tensors):
        type_name, data = tensor.tensor_type.name, np.array(tensor.data)
        if type_name in BLOCK_BYTES:
            tensors[tensor.name] = Blocks(type_name, data.reshape(len(data), -1, BLOCK_BYTES[type_name]))
        else:
            tensors[tensor.name] = data.view(_STORED_TYPES[type_name]).astype(np.float32)
    return tensors
