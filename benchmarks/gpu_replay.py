"""Times checks on a GPU, each as a whole process: 512 tokens of Qwen2.5-7B's shape in F16, with random weights.

    python benchmarks/gpu_replay.py FOLDER [--only NAME...]

FOLDER keeps the model and the traces (22 GB). transformers writes the full trace, in bfloat16.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from gpu_speed import MODELS, model_file
from processes import LAYERDIFF, measure

import layerdiff
from layerdiff.inputs.default import default_run

TOKENS = 512
CASES = ("full", "rope_frequency", "head_mapping", "activation")


def load_network(folder, name):
    """The file's layers repeat two drawn ones, so these do too."""
    shape, layers, type_name = MODELS[name]
    small = folder / shape / f"drawn-{type_name}"
    drawn = transformers.AutoModelForCausalLM.from_pretrained(small, dtype=torch.bfloat16).cuda()
    vocabulary = layerdiff.load_model(model_file(folder, name)).vocabulary
    settings = {"num_hidden_layers": layers, "layer_types": None, "vocab_size": vocabulary}
    with torch.device("cuda"):
        network = transformers.AutoModelForCausalLM.from_config(
            type(drawn.config)(**drawn.config.to_dict() | settings), dtype=torch.bfloat16
        )
    for index, layer in enumerate(network.model.layers):
        layer.load_state_dict(drawn.model.layers[index % len(drawn.model.layers)].state_dict())
    network.model.norm.load_state_dict(drawn.model.norm.state_dict())
    for table, rows in ((network.lm_head, drawn.lm_head), (network.model.embed_tokens, drawn.model.embed_tokens)):
        table.weight.copy_(rows.weight[torch.arange(vocabulary) % len(rows.weight)])
    return network.eval()


def plant(network, kind):
    """In transformers, which shares no code with the search."""
    if kind == "rope_frequency":
        network.model.rotary_emb.inv_freq **= 2 / 3  # a base of 10,000
    for layer in network.model.layers:
        if kind == "activation":
            layer.mlp.act_fn = torch.nn.GELU(approximate="tanh")
        if kind == "head_mapping":  # each query head reads the KV head of its index modulo their number
            attention = layer.self_attn
            for projection in (attention.k_proj, attention.v_proj):
                groups = attention.num_key_value_groups
                projection.register_forward_hook(lambda _, inputs, output, groups=groups: output.repeat(1, 1, groups))
            attention.num_key_value_groups = 1


@torch.no_grad()
def make_trace(folder, name, case):
    path = folder / f"{name}-{case}" if case == "full" else folder / f"{name}-{case}.npz"
    if not path.exists():
        network = load_network(folder, name)
        tokens = default_run(layerdiff.load_model(model_file(folder, name)), TOKENS).tokens
        ids = torch.tensor(tokens[None], device="cuda")
        if case == "full":
            with layerdiff.capture_model(network, path):
                network(ids)
        else:
            plant(network, case)
            np.savez(path, tokens=tokens, logits=network(ids, use_cache=False).logits[0].float().cpu().numpy())
        del network
        torch.cuda.empty_cache()
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=[name for name in MODELS if name.endswith("F16")], default="7B-F16")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    model = model_file(arguments.folder, arguments.model)
    for case in arguments.only:
        trace, saved = make_trace(arguments.folder, arguments.model, case), arguments.folder / f"{case}.json"
        command = [*LAYERDIFF, "check", trace, "--model", model, "--device", "cuda", "--report", saved]
        seconds, _ = measure(command, statuses=(0, 1, 3))
        report = json.loads(saved.read_text())
        causes = [f"{each['id']} {each['status']}" for finding in report["findings"] for each in finding["causes"]]
        print(f"{case}: {seconds:.1f} s, {report['verdict']}, {report['summary']}", *causes, sep="; ", flush=True)


if __name__ == "__main__":
    main()
