"""Tiny random models of any architecture that transformers has, shrunk from its default config."""

import json
import re
from pathlib import Path

import gguf
import numpy as np

from engines.checkpoints import read_safetensors
from engines.rotary import neighbour_order

_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 256),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "lru_width", "embedding_size"), 64),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "n_group", "num_key_value_heads"), 2),
    **dict.fromkeys(("topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups", "bos_token_id"), 1),
    **dict.fromkeys(
        ("head_dim", "kv_channels", "linear_key_head_dim", "linear_value_head_dim", "qk_nope_head_dim"), 16
    ),
    **dict.fromkeys(("state_size", "mamba_d_state", "ssm_state_size", "chunk_size", "mamba_chunk_size"), 16),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 32),
    **dict.fromkeys(("sliding_window", "window_size", "attention_chunk_size", "attention_window_size"), 24),
    **dict.fromkeys(("rotary_dim", "qk_rope_head_dim", "mamba_n_heads"), 8),
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "v_head_dim": 16, "pad_token_id": 0, "eos_token_id": 2},
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"num_heads": 4, "attention_types": [[["global", "local"], 2]]},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "mamba": {"intermediate_size": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 32},
    "olmoe": {"num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
}


def build(model_type, folder, **changes) -> Path:
    """Write config.json and model.safetensors into `folder`, and return it. Raises ValueError if it stays large."""
    import torch
    import transformers

    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_shrunk(kind().to_dict()) | changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 20_000_000:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            _randomise(name, parameter)
    model.save_pretrained(folder)
    return Path(folder)


def _shrunk(usual):
    settings = {key: size for key, size in _SIZES.items() if key in usual and not isinstance(usual[key], list | dict)}
    if "kv_lora_rank" in usual:
        settings |= {key: size for key, size in _LATENT.items() if key in usual}
    for name, part in usual.items():
        if name.endswith("_config") and isinstance(part, dict) and "model_type" in part:
            settings[name] = {"model_type": part["model_type"], **_shrunk(part)}
    return settings | _CHANGES.get(usual["model_type"], {})


def _randomise(name, parameter):
    """The usual start would leave attention uniform, activations linear, and norms and biases without effect."""
    if parameter.ndim < 2 or "norm" in name or "A_log" in name:
        parameter.add_(parameter.clone().normal_(0, 0.2))
    elif parameter.shape[0] >= 256 and any(part in name for part in ("emb", "wte", "wpe", "lm_head")):
        parameter.normal_(0, 0.2)
    else:
        parameter.normal_(0, parameter.shape[-1] ** -0.5)


def load(folder, dtype="bfloat16", **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options).requires_grad_(False)


def generate(model, length=32, steps=4, seed=0, **options):
    """A prefill of random ids, then decode steps."""
    import torch

    ids = torch.randint(3, 256, (1, length), generator=torch.Generator().manual_seed(seed))
    settings = {"max_new_tokens": steps + 1, "min_new_tokens": steps + 1, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings | options)


def plant(model, path, fault):
    """Spoil the module or the parameter at `path`."""
    import torch

    def scaled(module, arguments, output):
        return (output[0] * 1.25, *output[1:]) if isinstance(output, tuple) else output * 1.25

    if fault == "scaled":
        model.get_submodule(path).register_forward_hook(scaled)
    elif fault == "gelu":
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, torch.nn.GELU())
    elif fault == "unscaled scores":
        model.get_submodule(path).scaling = 1.0
    else:
        values = model.get_parameter(path)
        changes = {
            "zeros": torch.zeros_like,
            "transposed": lambda each: each.reshape(*each.shape[:-2], each.shape[-1], -1).mT.clone(),
            "reversed": lambda each: each.flip(-1),
            "previous layer's": lambda each: model.get_parameter(
                re.sub(r"\d+", lambda n: str(int(n[0]) - 1), path, count=1)
            ),
        }
        values.copy_(changes[fault](values))


def convert(folder, path, type_name):
    """A GGUF file of Granite or Mamba, with the names, keys and layouts of llama.cpp's converter."""
    config = json.loads((Path(folder) / "config.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(path, config["model_type"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"])
    for name, values in read_safetensors(Path(folder)).items():
        kind = gguf.GGMLQuantizationType[type_name if values.ndim == 2 and values.shape[1] % 32 == 0 else "F32"]
        if "q_proj" in name or "k_proj" in name:
            values = values[neighbour_order(len(values), config["hidden_size"] // config["num_attention_heads"])]
        values = np.ascontiguousarray(-np.exp(values) if "A_log" in name else values.squeeze())
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, kind), raw_dtype=kind)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config.get("num_attention_heads", 0))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["layer_norm_epsilon"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if config["model_type"] == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_ssm_conv_kernel(config["conv_kernel"])
        writer.add_ssm_inner_size(config["intermediate_size"])
        writer.add_ssm_state_size(config["state_size"])
        writer.add_ssm_time_step_rank(config["time_step_rank"])
    else:
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)
