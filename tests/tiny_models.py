"""Tiny models with random weights, built on the spot."""

import torch
from torch import nn

VOCABULARY = 128


def llama(kind="Llama", **options):
    """A decoder with a few large channels, as trained models have."""
    import transformers

    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "initializer_range": 0.05}
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**sizes | options))
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data[:2] += 5
        elif name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model.eval()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def mlp(width=48, hidden=100, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


def tokens(batches=4, seed=0, length=32):
    return list(torch.randint(VOCABULARY, (batches, 4, length), generator=torch.Generator().manual_seed(seed)))


def activations(batches=4, seed=0, width=48):
    values = torch.randn(batches, 2, 12, width, generator=torch.Generator().manual_seed(seed))
    return list(values * torch.logspace(-1, 1, width))


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
