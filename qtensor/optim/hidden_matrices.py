"""Finding the parameters that Muon is for. A shape cannot tell a convolution from a stack of experts."""

from torch import Tensor, nn

_NO_MATMUL = nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.ConvTranspose1d, nn.Bilinear


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the matrices and stacks of matrices that a model's numbered layers multiply their inputs by."""
    left_out = [module for module in model.modules() if isinstance(module, _NO_MATMUL)] + _heads(model)
    in_layers = {param for name, param in model.named_parameters() if _is_layer_matrix(name, param)}
    return in_layers - {param for module in left_out for param in module.parameters()}


def _is_layer_matrix(name: str, param: Tensor) -> bool:
    *path, leaf = name.split(".")
    if param.ndim not in (2, 3) or min(param.shape[-2:]) == 1 or not any(map(str.isdigit, path)):
        return False
    # Experts' stacks have any name. Among 2-D parameters are also their biases, and tables such as Mamba's A_log.
    return "bias" not in leaf and (param.ndim == 3 or "weight" in name)


def _heads(model: nn.Module) -> list[nn.Module]:
    """The output layers that may have a number: transformers' own, and the last linear layer of a `Sequential`."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = [getter() for getter in getters if getter is not None]
    if isinstance(model, nn.Sequential):
        heads += [layer for layer in model if isinstance(layer, nn.Linear)][-1:]
    return [head for head in heads if isinstance(head, nn.Module)]
