"""Mistakes that converters make, planted in a copy of a float16 or float32 GGUF file."""

import shutil
from contextlib import contextmanager

import gguf
import numpy as np


class Edit:
    """Changes a file in place. No edit changes its size."""

    def __init__(self, path):
        self.reader = gguf.GGUFReader(path, "r+")
        self.tensors = {tensor.name: tensor.data for tensor in self.reader.tensors}
        self.architecture = self.reader.fields["general.architecture"].contents()

    def value(self, key):
        """The writable array that holds a number; `{}` stands for the architecture."""
        field = self.reader.fields[key.format(self.architecture)]
        return field.parts[field.data[0]]

    def transpose(self, name):
        (tensor,) = (each for each in self.reader.tensors if each.name == name)
        tensor.data.reshape(-1)[:] = tensor.data.T.flatten()
        sizes = tensor.field.parts[3]
        sizes[:] = sizes[::-1].copy()


@contextmanager
def edited(source, target):
    shutil.copyfile(source, target)
    edit = Edit(target)
    yield edit
    edit.reader.data.flush()


def _wrong_base(edit):
    edit.value("{}.rope.freq_base")[0] /= 10


def _wrong_epsilon(edit):
    edit.value("{}.attention.layer_norm_rms_epsilon")[0] /= 10


def _unpermuted(edit):
    size = int(edit.value("{}.attention.key_length")[0])
    for name, values in edit.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            heads = values.reshape(-1, size, values.shape[1])
            heads[:] = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1)


def _zeroed(edit):
    edit.tensors["blk.2.ffn_down.weight"][:] = 0


def _wrong_bos(edit):
    edit.value("tokenizer.ggml.add_bos_token")[0] ^= True


# Each with the kind of fault that it is.
MISTAKES = {
    "rope-base": (_wrong_base, "rope_frequency"),
    "unpermuted": (_unpermuted, "rope_pairing"),
    "epsilon": (_wrong_epsilon, "norm"),
    "transposed": (lambda edit: edit.transpose("blk.1.attn_output.weight"), "weight_layout"),
    "zeroed": (_zeroed, "weight_source"),
    "bos": (_wrong_bos, "tokens"),
}
