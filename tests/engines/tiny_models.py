"""Tiny random Hugging Face models in which every operation matters."""

from pathlib import Path

NAMES = ("gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3")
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
}


def build(name, folder) -> Path:
    """Write the model `name` (config.json and model.safetensors) into `folder`, and return that folder."""
    # Imported late: they take seconds, and the names above are wanted when tests are collected.
    import torch
    import transformers

    model_type, options = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(list(_CONFIGS).index(name))
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            mean, deviation = _distribution(parameter_name, parameter.shape)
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
    inputs = shape[0] if name.startswith("transformer.") else shape[1]  # GPT-2 stores [in, out]
    writes_residual = any(part in name for part in ("o_proj", "down_proj", "c_proj"))
    return 0.0, (0.4 if writes_residual else 1.3) / inputs**0.5


def _add_outliers(layers):
    # Channel 15 is the slowest RoPE band of head 0, so the product of the two biases survives the rotation.
    layers[1].self_attn.q_proj.bias[15] = 300.0
    layers[1].self_attn.k_proj.bias[15] = 300.0
    layers[2].mlp.down_proj.weight[7] *= 3e5
