"""Writes a random Qwen2 model of any size quickly: its layers repeat two drawn ones, and its tables a few rows.

python benchmarks/random_models.py FOLDER SHAPE LAYERS [--quantise PREFIX/bin/llama-quantize]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from engines import gguf_files

# Width, feed-forward width, heads, KV heads, vocabulary.
SHAPES = {
    "135M": (576, 1536, 9, 3, 49152),
    "0.5B": (896, 4864, 14, 2, 151936),
    "1.5B": (1536, 8960, 12, 2, 151936),
    "7B": (3584, 18944, 28, 4, 152064),
}
TIED = ("0.5B", "1.5B")
DRAWN_LAYERS, DRAWN_ROWS = 2, 2048


def draw(shape):
    """The tensors outside the layers, and those of each drawn layer."""
    width, inner, heads, kv_heads, _ = SHAPES[shape]
    generator = np.random.default_rng(0)

    def normal(*size, mean=0.0, deviation=None):
        values = generator.standard_normal(size, np.float32) * np.float32(deviation or size[-1] ** -0.5) + mean
        return values.astype(ml_dtypes.bfloat16)

    def layer():
        narrow = width // heads * kv_heads
        tensors = {"self_attn.o_proj.weight": normal(width, width), "mlp.down_proj.weight": normal(width, inner)}
        for name, size in (("q", width), ("k", narrow), ("v", narrow)):
            tensors[f"self_attn.{name}_proj.weight"] = normal(size, width)
            tensors[f"self_attn.{name}_proj.bias"] = normal(size, deviation=0.2)
        tensors |= {f"mlp.{name}_proj.weight": normal(inner, width) for name in ("gate", "up")}
        norms = ("input_layernorm.weight", "post_attention_layernorm.weight")
        return tensors | {name: normal(width, mean=1, deviation=0.2) for name in norms}

    tables = ("model.embed_tokens.weight", "lm_head.weight")[: 1 if shape in TIED else 2]
    outer = {name: normal(DRAWN_ROWS, width) for name in tables}
    return outer | {"model.norm.weight": normal(width, mean=1, deviation=0.2)}, [layer() for _ in range(DRAWN_LAYERS)]


def repeated(values, rows):
    return values if values.ndim == 1 else np.resize(values, (rows, values.shape[1]))


def write_folder(folder, shape, drawn, layers, vocabulary):
    width, inner, heads, kv_heads, _ = SHAPES[shape]
    folder.mkdir(parents=True)
    config = {
        "model_type": "qwen2",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": shape in TIED,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shards = [{name: repeated(values, vocabulary) for name, values in drawn[0].items()}]
    for index in range(layers):
        shards.append({f"model.layers.{index}.{name}": each for name, each in drawn[1][index % DRAWN_LAYERS].items()})
    files = {}
    for index, tensors in enumerate(shards):
        save_file(tensors, folder / f"model-{index}.safetensors")
        files |= dict.fromkeys(tensors, f"model-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write_gguf(folder, shape, drawn, layers, type_name, quantise=None, vocabulary=None):
    """Rows are quantised independently, so the drawn ones are quantised once and then repeated."""
    vocabulary, small, path = (
        vocabulary or SHAPES[shape][-1],
        folder / f"drawn-{type_name}",
        folder / f"{type_name}.gguf",
    )
    write_folder(small, shape, drawn, DRAWN_LAYERS, DRAWN_ROWS)
    source = gguf_files.convert(small, small / "wide.gguf", "F16")
    if type_name != "F16":
        subprocess.run([quantise, source, source := small / "narrow.gguf", type_name], check=True, capture_output=True)
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "qwen2")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "qwen2.block_count", "qwen2.vocab_size"):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_block_count(layers)
    writer.add_vocab_size(vocabulary)
    for tensor in reader.tensors:
        if tensor.name.startswith("blk."):
            _, first, rest = tensor.name.split(".", 2)
            for index in range(int(first), layers, DRAWN_LAYERS):
                writer.add_tensor(f"blk.{index}.{rest}", tensor.data, raw_dtype=tensor.tensor_type)
        else:
            writer.add_tensor(tensor.name, repeated(tensor.data, vocabulary), raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("layers", type=int)
    parser.add_argument("--quantise", help="llama-quantize, to write FOLDER/Q4_K_M.gguf too")
    arguments = parser.parse_args()
    drawn = draw(arguments.shape)
    write_folder(arguments.folder, arguments.shape, drawn, arguments.layers, SHAPES[arguments.shape][-1])
    if arguments.quantise:
        write_gguf(arguments.folder, arguments.shape, drawn, arguments.layers, "Q4_K_M", arguments.quantise)


if __name__ == "__main__":
    main()
