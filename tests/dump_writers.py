"""Writes a dump of the plain engine as other tools would. Nothing here may import layerdiff."""

import base64
import io
import json
import struct

import numpy as np
import safetensors.numpy
import torch

WRITERS = {}

_MODULES = {
    "attn_norm": "input_layernorm",
    **{role: f"self_attn.{role}_proj" for role in "qkv"},
    "attn_out": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_out": "mlp.down_proj",
}
_ORCH = {
    "embedding_output": "embed",
    "layer0_attn_norm_output": "layers.0.attn_norm",
    **{f"layer0_{role}_pre_rope": f"layers.0.{role}" for role in "qkv"},
    **{f"layer0_{role}_post_rope": f"layers.0.{role}_rope" for role in "qk"},
    "layer0_attention_output": "layers.0.attn",
    "layer0_ffn_input": "layers.0.ffn_norm",
    "layer0_ffn_output": "layers.0.ffn_out",
    "layer0_output": "layers.0.out",
    "layer0_residual_output": "layers.0.out",
    "final_hidden_normed": "final_norm",
}


def writer(function):
    """Each takes a dump and an empty folder, and returns the path to pass."""
    WRITERS[function.__name__] = function
    return function


def layer_count(dump):
    return sum(name.endswith(".out") for name in dump)


def _text(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def _module_outputs(dump):
    outputs = {"model.embed_tokens": dump["embed"]}
    for layer in range(layer_count(dump)):
        outputs |= {f"model.layers.{layer}.{name}": dump[f"layers.{layer}.{role}"] for role, name in _MODULES.items()}
        outputs[f"model.layers.{layer}"] = dump[f"layers.{layer}.out"]
    outputs |= {"model.norm": dump["final_norm"], "lm_head": dump["logits"][-1:]}
    return {name: values[None] for name, values in outputs.items()}


def orch_checkpoints(dump, names=_ORCH):
    for step in np.unique(dump["steps"]):
        rows = np.flatnonzero(dump["steps"] == step)
        yield "embedding_input_ids", rows[0], dump["tokens"][rows].astype(np.float32)
        yield from ((name, rows[0], dump[node][rows].reshape(-1)) for name, node in names.items())
        yield "lm_head_logits_top64", rows[0], dump["logits"][rows[-1], :64]


@writer
def npz(dump, folder):
    np.savez(folder / "run.npz", **dump)
    return folder / "run.npz"


@writer
def compressed_npz(dump, folder):
    np.savez_compressed(folder / "run.npz", **{name: np.asfortranarray(values) for name, values in dump.items()})
    return folder / "run.npz"


@writer
def safetensors_file(dump, folder):
    safetensors.numpy.save_file(dump, folder / "run")
    return folder / "run"


@writer
def npy_folder(dump, folder):
    for name, values in dump.items():
        np.save(folder / f"{name}.npy", values)
    return folder


@writer
def torch_file(dump, folder):
    torch.save({name: torch.from_numpy(values) for name, values in dump.items()}, folder / "run.pt")
    return folder / "run.pt"


@writer
def orch_manifest(dump, folder):
    entries = []
    for name, token, values in orch_checkpoints(dump):
        file = f"run.{name}_tok{token}.f32"
        values.tofile(folder / file)
        entry = {"name": name, "token_idx": int(token), "count": values.size, "dtype": "float32"}
        entries.append(entry | {"file": f"elsewhere/{file}"})
    return _text(folder / "run.manifest.json", [json.dumps({"checkpoints": entries})])


@writer
def orch_npz(dump, folder):
    return npz({f"{name}_tok{token}": values for name, token, values in orch_checkpoints(dump)}, folder)


@writer
def checkpoint_lines(dump, folder):
    nodes = {"C0": "embed", "C1": "layers.0.out", "C23": f"layers.{layer_count(dump) - 1}.out"}
    lines = ["loading model", '{"level": "info", "message": "ready"}']
    for token in range(len(dump["tokens"])):
        for label, node in (nodes | {"C24": "final_norm", "C25": "logits"}).items():
            values = ",".join(f"{value:.6f}" for value in dump[node][token, :16])
            lines.append(
                f'{{"team":"T","ref":"ours","chk":"{label}","tok":{token},"dims":16,"dtype":"f32","values":[{values}]}}'
            )
    return _text(folder / "run.jsonl", lines)


@writer
def logit_lines(dump, folder):
    start = '{"checkpoint":"logits","team":"T","dtype":"f32","shape":"[1,512]"'
    rows = (",".join(f"{value:.6f}" for value in row[:10]) for row in dump["logits"])
    return _text(folder / "run.jsonl", (f'{start},"token_idx":{n},"values":[{row}]}}' for n, row in enumerate(rows)))


@writer
def printed_values(dump, folder):
    labels = {"After embedding": "embed"} | {f"After layer {n}": f"layers.{n}.out" for n in range(layer_count(dump))}
    lines = (
        f"[GREEN] {label}[0..9]: {' '.join(f'{value:.4f}' for value in dump[node][token, :10])} …"
        for token in range(len(dump["tokens"]))
        for label, node in labels.items()
    )
    return _text(folder / "run.log", lines)


@writer
def printed_statistics(dump, folder):
    nodes = {name: values for name, values in dump.items() if values.ndim == 2}
    lines = (
        f"{name} min={rows.min():.4f} max={rows.max():.4f} mean={rows.mean():.4f}"
        for step in np.unique(dump["steps"])
        for name, rows in ((name, values[dump["steps"] == step]) for name, values in nodes.items())
    )
    return _text(folder / "run.log", lines)


@writer
def transformers_debugger(dump, folder):
    outputs = {name: values for name, values in _module_outputs(dump).items() if not name[-1].isdigit()}
    files = {f".{name}_outputs": values for name, values in outputs.items()}
    files["_inputs_kwargs_input_ids"] = dump["tokens"][None]
    for layer in range(layer_count(dump)):
        after = f"layers.{layer + 1}" if layer + 1 < layer_count(dump) else "norm"
        files[f".model.{after}_inputs_args_0"] = dump[f"layers.{layer}.out"][None]
        files[f".model.layers.{layer}.mlp.down_proj_inputs_args_0"] = dump[f"layers.{layer}.ffn_act"][None]
    for name, values in files.items():
        safetensors.numpy.save_file({"data": values}, folder / f"LlamaForCausalLM{name}.safetensors")
    return folder


@writer
def sglang_dumper(dump, folder):
    outputs = {f"non_intrusive__{name}.output": values for name, values in _module_outputs(dump).items()}
    for index, (name, values) in enumerate(({"input_ids": dump["tokens"][None]} | outputs).items(), 1):
        content = {"value": torch.from_numpy(values), "meta": {"name": name}}
        torch.save(content, folder / f"step=0___rank=0___dump_index={index}___name={name}.pt")
    return folder


def polygraphy_run(dump):
    def encoded(values):
        np.save(file := io.BytesIO(), values)
        return {"values": {"array": base64.b64encode(file.getvalue()).decode()}}

    return [{"outputs": {name: encoded(values) for name, values in _module_outputs(dump).items()}}]


@writer
def polygraphy(dump, folder):
    return _text(folder / "outputs.json", [json.dumps({"lst": [["runner", polygraphy_run(dump)]]})])


@writer
def llama_debug(dump, folder):
    dump["logits"][-1].tofile(folder / "run.bin")
    dump["tokens"].astype(np.int32).tofile(folder / "run-tokens.bin")
    return folder / "run.bin"


@writer
def eval_callback(dump, folder):
    count = len(dump["tokens"])
    lines = [f"0.00.412.451 I number of input tokens = {count}", *(f"0.00.412.451 I   {n}" for n in dump["tokens"])]

    def edges(items):
        return [*items[:3], None, *items[-3:]] if len(items) > 6 else list(items)

    def add(name, operation, sources, values):
        sizes = ", ".join(map(str, [*values.shape[::-1], 1, 1][:4]))
        sources = ", ".join(f"{source}{{1, 1, 1, 1}}" for source in sources)
        lines.extend([f"common_debug_cb_eval: {name:>24} = (f32) {operation:>10}({sources}}}) = {{{sizes}}}", "    ["])
        for plane in edges(values.reshape(-1, *values.shape[-2:])):
            for row in [] if plane is None else edges(plane):
                cells = [] if row is None else ["   ..." if each is None else f"{each:12.4f}" for each in edges(row)]
                lines.append(f"            [{', '.join(cells)}  ]," if cells else "            ..., ")
        lines.extend(["    ]", f"    sum = {values.sum():f}"])

    add("embd", "GET_ROWS", ["token_embd.weight", "inp_tokens"], dump["embed"])
    for n in range(layer_count(dump)):
        node = {name.rpartition(".")[2]: values for name, values in dump.items() if name.startswith(f"layers.{n}.")}
        add(f"attn_norm-{n}", "MUL", [f"norm-{n}", f"blk.{n}.attn_norm.weight"], node["attn_norm"])
        add(f"Qcur-{n}", "MUL_MAT", [f"blk.{n}.attn_q.weight", f"attn_norm-{n}"], node["q"])
        add(f"Qcur-{n}", "RESHAPE", [f"Qcur-{n}"], node["q"].reshape(count, 4, -1))
        add(f"Qcur-{n}", "ROPE", [f"Qcur-{n}", "leaf_5"], node["q_rope"].reshape(count, 4, -1))
        for part in ("gate", "up"):
            add(f"ffn_{part}-{n}", "MUL_MAT", [f"blk.{n}.ffn_{part}.weight", f"ffn_norm-{n}"], node[f"ffn_{part}"])
        add(f"ffn_swiglu-{n}", "SWIGLU", [f"ffn_gate-{n}", f"ffn_up-{n}"], node["ffn_act"])
        add(f"l_out-{n}", "ADD", [f"ffn_out-{n}", f"ffn_inp-{n}"], node["out"])
    add("result_output", "MUL_MAT", ["output.weight", "result_norm"], dump["logits"][-1:])
    return _text(folder / "run.txt", lines)


def shaped_checkpoints(dump, folder, fastest_first):
    """GPT-2's twelve numbered checkpoints, but for the generated tokens."""
    layer = {name.rpartition(".")[2]: values for name, values in dump.items() if name.startswith("layers.0.")}
    by_head = {role: layer[role].reshape(len(dump["tokens"]), 4, -1) for role in "qkv"}
    files = {
        "01_ln1_output": layer["attn_norm"],
        **{f"02_{role}": values for role, values in by_head.items()},
        **{f"03_cache_{role}": layer[f"{role}_cache"] for role in "kv"},
        "04_scores": layer["scores"],
        "05_output": layer["attn_out"],
        "06_ffn": layer["ffn_out"],
        "07_block_output": layer["out"],
        "08_logits": dump["logits"],
        "09_selected_logits": dump["logits"][-1],
        "10_argmax": dump["next_token"][-1:].astype(np.float32),
        "11_softmax": dump["token_probs"][-1],
    }
    for name, values in files.items():
        sizes = values.shape[::-1] if fastest_first else values.shape
        header = struct.pack(f"<i{len(sizes)}q", len(sizes), *sizes)
        (folder / f"checkpoint_{name}.bin").write_bytes(header + values.tobytes())
    return folder
