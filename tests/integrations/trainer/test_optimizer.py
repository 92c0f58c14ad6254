"""set_trainer_optimizer, against the optimizers that Trainer builds by itself."""

import pytest
import torch

import qtensor
from tests.integrations.trainer.helpers import (
    assert_equal,
    callback,
    lora,
    make_trainer,
    moe,
    tiny,
    transformers,
    weights,
)
from tests.optim.helpers import is_8bit

SETTINGS = {"learning_rate": 3e-3, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.3}
SETTINGS |= {"lr_scheduler_type": "cosine", "warmup_steps": 1, "max_steps": 3, "save_strategy": "no"}


def groups(trainer, *keys):
    names = {param: name for name, param in trainer.model.named_parameters()}
    return [
        ([names[param] for param in group["params"]], *(group[key] for key in ("lr", "initial_lr", *keys)))
        for group in trainer.optimizer.param_groups
    ]


@pytest.mark.parametrize("model", [tiny, lora])
def test_groups_and_updates_follow_the_stock_adamw(tmp_path, model):
    stock, ours = (make_trainer(tmp_path, model(), gradient_accumulation_steps=2, **SETTINGS) for _ in range(2))
    start = weights(ours)
    qtensor.set_trainer_optimizer(ours)
    for trainer in (stock, ours):
        torch.manual_seed(0)
        trainer.train()
    assert groups(ours, "betas", "eps", "weight_decay") == groups(stock, "betas", "eps", "weight_decay")
    assert any(is_8bit(state["exp_avg"]) for state in ours.optimizer.state.values())
    actual, expected = (torch.cat([(weights(t)[k] - start[k]).flatten() for k in start]) for t in (ours, stock))
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_sgd_reads_optim_args_as_the_stock_one_does(tmp_path):
    settings = SETTINGS | {"optim": "sgd", "optim_args": "momentum=0.7, nesterov=true"}
    stock, ours = make_trainer(tmp_path, **settings), make_trainer(tmp_path, **settings)
    qtensor.set_trainer_optimizer(ours, qtensor.SGD8bit)
    for trainer in (stock, ours):
        trainer.create_optimizer_and_scheduler(3)
    assert type(ours.optimizer) is qtensor.SGD8bit
    assert groups(ours, "momentum", "nesterov", "weight_decay") == groups(stock, "momentum", "nesterov", "weight_decay")


def test_lion_and_subclasses_get_the_betas_and_the_options(tmp_path):
    class Forwarding(qtensor.Lion8bit):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    trainer = make_trainer(tmp_path, **SETTINGS)
    qtensor.set_trainer_optimizer(trainer, Forwarding, block_size=32)
    trainer.train()
    assert groups(trainer, "betas")[0][2:] == (3e-3, (0.8, 0.9))
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"].block_size == 32


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tmp_path):
    def step_by_hand(*_, **__):
        for own, param in zip(twin.parameters(), trainer.model.parameters(), strict=True):
            own.grad = param.grad.clone()
        muon.step()
        adamw.step()

    settings = SETTINGS | {"lr_scheduler_type": "constant", "warmup_steps": 0}
    trainer, twin = make_trainer(tmp_path, moe(), **settings), moe()
    named = dict(twin.named_parameters())
    hidden = [param for name, param in named.items() if "layers" in name and param.ndim > 1]
    norms = {"params": [param for name, param in named.items() if "norm" in name], "weight_decay": 0}
    muon = qtensor.Muon8bit([{"params": hidden, "state_bits": 32}], 3e-3, 0.3, 0.7, adjust_lr_fn="match_rms_adamw")
    ends = {"params": [twin.lm_head.weight, twin.model.embed_tokens.weight]}
    adamw = torch.optim.AdamW([ends, norms], 3e-3, (0.8, 0.9), 1e-5, 0.3)
    qtensor.set_trainer_optimizer(trainer, qtensor.Muon8bit, momentum=0.7, fp32_state="*")
    trainer.add_callback(callback(on_pre_optimizer_step=step_by_hand))
    trainer.train()
    torch.testing.assert_close(weights(trainer), dict(twin.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", [qtensor.AdamW8bit, qtensor.Muon8bit])
def test_named_parameters_keep_fp32_state(tmp_path, kind):
    trainer = make_trainer(tmp_path, **SETTINGS)
    qtensor.set_trainer_optimizer(trainer, kind, fp32_state=["*embed_tokens", "*.mlp", "lm_head.weight"])
    trainer.train()
    states = {name: trainer.optimizer.state[param] for name, param in trainer.model.named_parameters()}
    in_8bit = {name.split(".")[-2] for name, state in states.items() if any(map(is_8bit, state.values()))}
    assert in_8bit == {"q_proj", "o_proj"}  # the others of attention are too small


def test_muon_with_adamw_steps_in_backward_as_it_does_afterwards(tmp_path):
    def run(in_backward):
        trainer = make_trainer(tmp_path, max_grad_norm=1e3, logging_steps=1, **SETTINGS)
        qtensor.set_trainer_optimizer(trainer, qtensor.Muon8bit)
        if in_backward:
            qtensor.step_in_backward(trainer.create_optimizer())
        trainer.train()
        return weights(trainer), [entry["grad_norm"] for entry in trainer.state.log_history[:-1]]

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-6)


def test_each_run_of_model_init_reads_the_arguments_anew(tmp_path):
    trainer = make_trainer(tmp_path, init={"model_init": lambda: tiny()}, **SETTINGS)
    qtensor.set_trainer_optimizer(trainer)
    trainer.train()
    first = weights(trainer)
    trainer.train()
    assert_equal(weights(trainer), first)
    trainer.args.learning_rate = 0.5
    trainer.train()
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 0.5


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"lr": 1.0}, "Set learning_rate there"),
        ({"optim_args": "weight_decay=0.1"}, {}, "Set weight_decay there"),
        ({"optim_args": "momentum=0.9"}, {}, "AdamW8bit has no option momentum"),
        ({"optim_args": "amsgrad=no"}, {}, "Write name=value"),
        ({"optim_args": "amsgrad"}, {}, "Write name=value"),
        ({"optim_args": "block_size=64"}, {"block_size": 32}, "Give it once"),
        ({}, {"master_weight_bits": 7}, "master_weight_bits=7"),
        ({}, {"optimizer_class": qtensor.Muon8bit, "amsgrad": True}, "has no option amsgrad"),
        ({}, {"fp32_state": ["embed_tokens"]}, r"try '\*embed_tokens\*'"),
        ({}, {"optimizer_class": torch.optim.AdamW}, "not one of qtensor's"),
        ({"init": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}}, {}, "has an optimizer already"),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(tmp_path, settings, options, message):
    trainer = make_trainer(tmp_path, **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        qtensor.set_trainer_optimizer(trainer, **options)
    assert trainer.get_optimizer_cls_and_kwargs is transformers.Trainer.get_optimizer_cls_and_kwargs


def test_a_subclass_that_builds_its_own_optimizer_does_not_train(tmp_path):
    class Own(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    trainer = make_trainer(tmp_path, kind=Own)
    qtensor.set_trainer_optimizer(trainer)
    with pytest.raises(RuntimeError, match="made SGD, not AdamW8bit"):
        trainer.train()
    assert trainer.state.global_step == 0
