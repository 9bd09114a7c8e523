"""Decoders as ONNX graphs: with ONNX Runtime's fused operations, and merged as optimum does it."""

import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def fused_llama(folder, path, dtype=np.float32, **attention):
    """Packed QKV, RoPE inside attention, and weights in a file of their own. `attention` overrides its attributes."""
    config, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    heads, kv_heads, layers = (config[f"num_{key}"] for key in ("attention_heads", "key_value_heads", "hidden_layers"))
    size, kind = config["head_dim"], helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes, weights = [], []

    def constant(values):
        weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"w{len(weights)}"))
        return weights[-1].name

    def apply(operation, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"v{len(nodes)}"]
        fused = operation in ("GroupQueryAttention", "SkipSimplifiedLayerNormalization")
        nodes.append(helper.make_node(operation, inputs, outputs, domain="com.microsoft" * fused, **attributes))
        return outputs[0]

    def linear(values, *stems):
        return apply("MatMul", values, constant(np.vstack([stored[f"{stem}.weight"] for stem in stems]).T))

    def add_and_norm(stream, branch, stem, last=False):
        outputs = [f"v{len(nodes)}", "", "", f"s{len(nodes)}"]
        inputs, epsilon = (stream, branch, constant(stored[f"{stem}.weight"])), config["rms_norm_eps"]
        apply("SkipSimplifiedLayerNormalization", *inputs, outputs=outputs[: 1 if last else 4], epsilon=epsilon)
        return outputs[3], outputs[0]

    angles = np.arange(128)[:, None] * config["rope_parameters"]["rope_theta"] ** -(np.arange(0, size, 2) / size)
    tables = constant(np.cos(angles)), constant(np.sin(angles))
    head = constant(stored["model.embed_tokens.weight"].T)
    stream = apply("Gather", apply("Transpose", head), "input_ids")
    gain = constant(stored["model.layers.0.input_layernorm.weight"])
    normal = apply("SimplifiedLayerNormalization", stream, gain, epsilon=config["rms_norm_eps"], axis=-1)
    caches = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    for layer in range(layers):
        stem, own = f"model.layers.{layer}", caches[2 * layer : 2 * layer + 2]
        packed = linear(normal, *(f"{stem}.self_attn.{part}_proj" for part in "qkv"))
        inputs = (packed, "", "", *(f"past_key_values.{each}" for each in own), "seqlens_k", "total_sequence_length")
        settings = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1} | attention
        outputs = [f"mixed{layer}", *(f"present.{each}" for each in own)]
        mixed = apply("GroupQueryAttention", *inputs, *tables, outputs=outputs, **settings)
        branch = linear(mixed, f"{stem}.self_attn.o_proj")
        stream, normal = add_and_norm(stream, branch, f"{stem}.post_attention_layernorm")
        gate, up = (linear(normal, f"{stem}.mlp.{part}_proj") for part in ("gate", "up"))
        branch = linear(apply("Mul", apply("Mul", gate, apply("Sigmoid", gate)), up), f"{stem}.mlp.down_proj")
        last = layer == layers - 1
        following = "model.norm" if last else f"model.layers.{layer + 1}.input_layernorm"
        stream, normal = add_and_norm(stream, branch, following, last)
    apply("Cast", apply("MatMul", normal, head), outputs=["logits"], to=TensorProto.FLOAT)

    described = helper.make_tensor_value_info
    inputs = [
        described("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        described("seqlens_k", TensorProto.INT32, ["batch"]),
        described("total_sequence_length", TensorProto.INT32, []),
        *(described(f"past_key_values.{each}", kind, ["batch", kv_heads, "past", "size"]) for each in caches),
    ]
    outputs = [described("logits", TensorProto.FLOAT, None), *(described(f"present.{c}", kind, None) for c in caches)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data")
    return path


def merged(without_past, with_past, path):
    """One graph, in which `use_cache_branch` chooses between the two."""
    models = {"else_branch": onnx.load(without_past), "then_branch": onnx.load(with_past)}
    whole = models["then_branch"]
    branches = {
        name: helper.make_graph(model.graph.node, name, [], model.graph.output, model.graph.initializer)
        for name, model in models.items()
    }
    switch = helper.make_node("If", ["use_cache_branch"], [each.name for each in whole.graph.output], **branches)
    inputs = [*whole.graph.input, helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
    graph = helper.make_graph([switch], "merged", inputs, whole.graph.output)
    onnx.save(helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version), path)
    return path
