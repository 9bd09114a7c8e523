"""An architecture that transformers does not know, as a model's own code. Its experts run in a Python loop."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class RemoteConfig(PreTrainedConfig):
    model_type = "remote"
    vocab_size, hidden_size, num_hidden_layers = 256, 32, 3


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Linear(width, width)
        self.gate = nn.Linear(width, 6, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, stream):
        earlier = nn.functional.pad(self.norm(stream), (0, 0, 1, -1))
        stream = stream + self.mix(earlier).clamp(-3, 3)
        rows = stream[0]
        weights, chosen = self.gate(rows).softmax(-1).topk(2)
        total = torch.zeros_like(rows)
        for index in set(chosen.flatten().tolist()):
            tokens, slots = torch.where(chosen == index)
            total[tokens] += self.experts[index](rows[tokens]) * weights[tokens, slots, None]
        return stream + total


class RemoteModel(PreTrainedModel):
    config_class = RemoteConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Layer(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **options):
        stream = self.embed_tokens(input_ids)
        for block in self.blocks:
            stream = block(stream)
        return CausalLMOutput(logits=self.lm_head(stream))
