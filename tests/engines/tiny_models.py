"""Tiny random Hugging Face models in which every operation matters."""

from pathlib import Path

NAMES = ("gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3")
# These run in transformers and llama.cpp, but not in the plain engine.
MORE_NAMES = ("gemma2", "gemma3", "gemma3_vision", "phi3", "phi3_long", "yarn", "mixtral", "qwen3_moe")
# A Qwen3-MoE with a dense layer, whose weights are not renormalised. No GGUF file can say either.
PLAIN_MIXTURE = "qwen3_moe_plain"
# A Qwen2 whose raw scores and residual stream leave the float16 range. It is healthy in float32 and bfloat16 only.
OVERFLOWING = "overflowing"

_COMMON = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2}
_ROTARY = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
# Wavelengths are 6, 14, 32, 74, 167 and up: two bands stay, two blend and the rest slow down.
_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}

_YARN_SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# Calls that end past 36 tokens use the long factors.
_LONG_SCALING = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 16 for pair in range(12)],
    "long_factor": [1.1 + pair * pair / 4 for pair in range(12)],
}
_GEMMA = {"rms_norm_eps": 1e-6, "tie_word_embeddings": True, "sliding_window": 12, "head_dim": 64}
_GEMMA3 = {
    **_ROTARY,
    **_GEMMA,
    "num_hidden_layers": 7,
    "query_pre_attn_scalar": 64,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    },
}
_QWEN3_MOE = {"head_dim": 64, "moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _rotary(base, scaling=None, **changes):
    return {**_ROTARY, "rope_parameters": {"rope_type": "default", "rope_theta": base, **(scaling or {})}, **changes}


_CONFIGS = {
    "gpt2": ("gpt2", {"n_layer": 4, "n_embd": 128, "n_inner": 352, "n_head": 4, "n_positions": 2048}),
    "llama": ("llama", _rotary(1e5, tie_word_embeddings=True)),
    "llama3": ("llama", _rotary(5e5, _LLAMA3_SCALING)),
    "mistral": ("mistral", _rotary(1e4, sliding_window=24, hidden_size=192, num_attention_heads=6)),
    "qwen2": ("qwen2", _rotary(1e6, rms_norm_eps=1e-6)),
    "qwen3": ("qwen3", _rotary(1e6, rms_norm_eps=1e-6, head_dim=64, tie_word_embeddings=True)),
    OVERFLOWING: ("qwen2", _rotary(1e6, rms_norm_eps=1e-6)),
    # The caps are as low as the scores and logits of these weights.
    "gemma2": (
        "gemma2",
        _rotary(1e4, **_GEMMA, query_pre_attn_scalar=64, attn_logit_softcapping=5.0, final_logit_softcapping=3.0),
    ),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3_vision": ("gemma3", {"text_config": _COMMON | _GEMMA3, "vision_config": _VISION}),
    "phi3": ("phi3", _rotary(1e4, pad_token_id=0)),
    "phi3_long": ("phi3", _rotary(1e4, _LONG_SCALING, pad_token_id=0, original_max_position_embeddings=36)),
    "yarn": ("qwen2", _rotary(1e4, _YARN_SCALING)),
    "mixtral": ("mixtral", _rotary(1e6, intermediate_size=96, num_local_experts=8, num_experts_per_tok=2)),
    "qwen3_moe": ("qwen3_moe", _rotary(1e6, **_QWEN3_MOE, norm_topk_prob=True)),
    PLAIN_MIXTURE: ("qwen3_moe", _rotary(1e6, **_QWEN3_MOE, mlp_only_layers=[1])),
    "gemma": ("gemma", _rotary(1e4, head_dim=64, tie_word_embeddings=True)),  # the example in the docs
}


def build(name, folder, **changes) -> Path:
    """Write the model `name` (config.json and model.safetensors) into `folder`, and return that folder."""
    # Imported late: they take seconds, and the names above are wanted when tests are collected.
    import torch
    import transformers

    model_type, options = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(list(_CONFIGS).index(name))
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            mean, deviation = _distribution(parameter_name, parameter.shape)
            if model_type.startswith("gemma") and parameter_name.endswith("norm.weight"):
                mean -= 1  # Gemma adds 1 to it
            parameter.normal_(mean, deviation, generator=generator)
        if name == OVERFLOWING:
            _add_outliers(model.model.layers)
    model.save_pretrained(folder)
    return Path(folder)


def _distribution(name, shape):
    """Mean and deviation of one parameter. The usual 0.02 would leave attention uniform and activations linear."""
    if name.endswith("bias"):
        return 0.0, 0.2
    if len(shape) == 1:
        return (1.3 if "q_norm" in name or "k_norm" in name else 1.0), 0.25
    if any(part in name for part in ("embed_tokens", "wte", "wpe", "lm_head")):
        return 0.0, 0.1
    inputs = shape[0] if name.startswith("transformer.") else shape[-1]  # GPT-2 stores [in, out]
    writes_residual = any(part in name for part in ("o_proj", "down_proj", "c_proj"))
    return 0.0, (0.4 if writes_residual else 1.3) / inputs**0.5


def _add_outliers(layers):
    # Channel 15 is the slowest RoPE band of head 0, so the product of the two biases survives the rotation.
    layers[1].self_attn.q_proj.bias[15] = 300.0
    layers[1].self_attn.k_proj.bias[15] = 300.0
    layers[2].mlp.down_proj.weight[7] *= 3e5
