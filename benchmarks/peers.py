"""The baselines from other libraries, each used as its own documentation shows."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def fused_adamw(params: Iterable[Tensor], lr: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=lr, fused=True)


class Lion(torch.optim.Optimizer):
    """Lion (arXiv 2302.06675) with fp32 momentum, which torch.optim lacks. It takes one tensor at a time."""

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for param in (param for param in group["params"] if param.grad is not None):
                if not self.state[param]:
                    self.state[param]["exp_avg"] = torch.zeros_like(param)
                momentum = self.state[param]["exp_avg"]
                param.mul_(1 - lr * group["weight_decay"]).sub_(param.grad.lerp(momentum, beta1).sign_(), alpha=lr)
                momentum.lerp_(param.grad, 1 - beta2)


def hidden_matrices(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """The matrices of a decoder's layers, which Muon takes, and the other parameters."""
    is_hidden = {param: param.ndim > 1 and ".layers." in name for name, param in model.named_parameters()}
    return [param for param in is_hidden if is_hidden[param]], [param for param in is_hidden if not is_hidden[param]]


def optimizers() -> dict[str, Callable[..., torch.optim.Optimizer]]:
    """The 8-bit AdamWs that are installed."""
    names = [name for name in ("torchao", "bitsandbytes") if importlib.util.find_spec(name)]
    return {name: importlib.import_module(f"{name}.optim").AdamW8bit for name in names}


def _decoder_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {
        name: module for name, module in model.named_modules() if isinstance(module, nn.Linear) and name != "lm_head"
    }


def torchao_dynamic_(model: nn.Module) -> None:
    from torchao.quantization import FqnToConfig, Int8DynamicActivationInt8WeightConfig, quantize_

    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    quantize_(model, FqnToConfig(dict.fromkeys(_decoder_layers(model), config)), filter_fn=None)


def torchao_static_(model: nn.Module, batches: Sequence[Tensor]) -> None:
    """Apply torchao's static int8 config, with each input's scale taken from its absmax."""
    from torchao.quantization import FqnToConfig, Int8StaticActivationInt8WeightConfig, PerRow, PerTensor, quantize_

    layers = _decoder_layers(model)
    absmax: dict[nn.Module, float] = {}

    def observe(module: nn.Module, args: Any) -> None:
        absmax[module] = max(absmax.get(module, 0.0), args[0].abs().max().item())

    hooks = [layer.register_forward_pre_hook(observe) for layer in layers.values()]
    with torch.no_grad():
        for batch in batches:
            model(batch)
    for hook in hooks:
        hook.remove()
    configs = {
        name: Int8StaticActivationInt8WeightConfig(
            act_quant_scale=torch.full((1, 1, 1), absmax[layer] / 127.5),
            granularity=[PerTensor(), PerRow()],
            set_inductor_config=False,
        )
        for name, layer in layers.items()
    }
    quantize_(model, FqnToConfig(configs), filter_fn=None)


def llm_compressor_(model: Any, batches: Sequence[Tensor]) -> None:
    """Apply llm-compressor's W8A8 example: SmoothQuant at 0.8 and GPTQ, with per-token input scales."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    recipe = [
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
    ]
    samples: Any = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    oneshot(model=model, dataset=torch.utils.data.DataLoader(samples, batch_size=None), recipe=recipe)
