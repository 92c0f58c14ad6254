import torch

from tests import tiny_models

BATCHES = tiny_models.tokens(2, length=8)
PROMPT = tiny_models.tokens(1, seed=1, length=8)[0]


def one_block(model_type="llama", **options):
    experts = {"num_experts": 4} if model_type == "qwen3_moe" else {}
    return tiny_models.family(model_type, num_hidden_layers=1, **experts | options)


def load(folder, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def nbytes(module):
    return sum(parameter.nbytes for parameter in module.parameters())


@torch.no_grad()
def logits_of(model):
    return model(PROMPT.to(model.device)).logits.cpu()


def error_of(model, float_model):
    return tiny_models.relative_error(logits_of(model), logits_of(float_model))
