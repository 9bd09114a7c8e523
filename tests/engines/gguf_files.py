"""Convert a Hugging Face folder to GGUF, with the names, keys and layouts of llama.cpp's converter."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np

from engines.checkpoints import read_safetensors
from engines.rotary import llama3_divisors, neighbour_order
from engines.settings import global_rope, read_config, settings_of

_ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_PRE_TOKENISERS = {"gpt2": "gpt-2", "llama": "smollm", "mixtral": "smollm", "qwen2": "qwen2", "qwen3": "qwen2"}


def convert(folder, path, type_name="F32", split=1) -> Path:
    """Write the model with its matrices in `type_name`, and return the file to open (the first, if it is split)."""
    folder, config = Path(folder), read_config(folder)
    model = settings_of(config)
    tensors = dict(_tensors(folder, model))
    for which in ("long", "short") if "long_factor" in global_rope(config) else ():
        tensors[f"rope_factors_{which}.weight"] = np.float32(global_rope(config)[f"{which}_factor"])
    writer = gguf.GGUFWriter(
        path,
        gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[model.family]],
        split_max_tensors=math.ceil(len(tensors) / split) if split > 1 else 0,
    )
    for name, values in tensors.items():
        stored_type = _stored_type(name, values, gguf.GGMLQuantizationType[type_name])
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored_type), raw_dtype=stored_type)
    _add_settings(writer, model, type_name)
    _add_scaling(writer, config, model)
    _add_optional_settings(writer, config)
    _add_tokeniser(writer, folder, model)
    first_file = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first_file


def _tensors(folder, model):
    """Yield each GGUF name with its float32 values; matrices are [out, in]."""
    architecture = _ARCHITECTURES[model.family]
    names = gguf.get_tensor_name_map(architecture, model.layers)
    if model.llama3_scaling:
        frequencies = model.rope_base ** -(np.arange(0, model.head_size, 2) / model.head_size)
        yield "rope_freqs.weight", llama3_divisors(frequencies, model.llama3_scaling)
    for name, values in _stacked(read_safetensors(folder)).items():
        if "vision_tower" in name or "multi_modal_projector" in name:
            continue
        name = name.removeprefix("language_model.")
        if model.family.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if name.endswith((".attn.bias", ".attn.masked_bias", ".inv_freq")):  # buffers that old checkpoints saved
            continue
        if name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight")):
            values = values.T
        if architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
            values = values[neighbour_order(len(values), model.head_size)]
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), values


def _stacked(tensors):
    """The tensors, with those of a layer's experts as one `[experts, out, in]`."""
    stacks = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        if match := re.fullmatch(r"(.*\.experts)\.\d+(\..*)", name):
            # The gguf package knows Mixtral's stacks under the names of Mistral's own release.
            stack = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", match[1] + match[2])
            stacks.setdefault(stack, []).append(tensors.pop(name))
    return tensors | {name: np.stack(each) for name, each in stacks.items()}


def _stored_type(name, values, wanted):
    if values.ndim == 1 or name.endswith(("position_embd.weight", "ffn_gate_inp.weight")):
        return gguf.GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return gguf.GGMLQuantizationType.F16 if values.shape[-1] % block_size else wanted


def _add_settings(writer, model, type_name):
    writer.add_type("model")
    writer.add_vocab_size(model.vocabulary)
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.feed_forward)
    writer.add_head_count(model.heads)
    writer.add_file_type(getattr(gguf.LlamaFileType, f"MOSTLY_{type_name}", gguf.LlamaFileType.ALL_F32))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if model.family == "gpt2":
        writer.add_layer_norm_eps(model.epsilon)
        return
    writer.add_head_count_kv(model.kv_heads)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(model.epsilon)
    if model.family != "qwen2":
        writer.add_key_length(model.head_size)
        writer.add_value_length(model.head_size)
    if model.family in ("llama", "mistral", "mixtral"):
        writer.add_rope_dimension_count(model.head_size)
    if model.window:  # Mistral files in the wild often lack this key, but without it the file is another model
        writer.add_sliding_window(model.window)


def _add_scaling(writer, config, model):
    rope = global_rope(config)
    kind, length = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(length)
    if kind == "longrope":
        writer.add_rope_dimension_count(2 * len(rope["long_factor"]))
        writer.add_rope_scaling_attn_factors(math.sqrt(math.log(model.context) / math.log(length)))


def _add_optional_settings(writer, config):
    adders = {
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts": writer.add_expert_count,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for key, add in adders.items():
        if config.get(key):
            add(config[key])


def _add_tokeniser(writer, folder, model):
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokeniser = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    texts = [f"[PAD{index}]" for index in range(model.vocabulary)]
    types = [gguf.TokenType.UNUSED] * model.vocabulary
    for text, index in tokeniser["model"]["vocab"].items():
        texts[index], types[index] = text, gguf.TokenType.NORMAL
    for token in tokeniser["added_tokens"]:
        texts[token["id"]] = token["content"]
        types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENISERS.get(model.family, "default"))
    writer.add_token_list(texts)
    writer.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
