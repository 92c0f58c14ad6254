"""Private names of PyTorch, numba and CPython: all are in qtensor/_compat.py, and each still does what we need."""

import ast
import importlib
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.flop_counter import FlopCounterMode

from qtensor import Int8Weight, _compat
from tests.test_package import syntax_trees

# Underscored, but documented.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit", "_fields_"}
FOREIGN_ROOTS = {"torch", "dist", "dcp", "nn", "F", "Tensor", "aten", "c10d", "functional", "numba", "os", "sys"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) in ("self", "cls"))


def foreign_private_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for path in (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names):
                yield from [path] * (any(map(is_private, path.split("."))) or "numba.core" in path)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            yield from [path] * (node.attr not in ours or path.partition(".")[0] in FOREIGN_ROOTS)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "attrgetter"):
            names = [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
            yield from (name for name in names if is_private(str(name)) and name not in ours)


def test_no_other_module_uses_a_private_name():
    trees = syntax_trees()
    del trees[Path("_compat.py")], trees[Path("integrations/transformers.py")]  # which has transformers' own
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    assert [(str(path), name) for path, tree in trees.items() for name in foreign_private_names(tree, ours)] == []


def inside(context, probe):
    with context:
        return probe()


def called_under(transform, probe):
    seen = []
    transform(lambda x: seen.append(probe()) or x + 1)(torch.ones(2))
    return seen[0]


def trace(function):
    return lambda x: torch.jit.trace(function, x)


def takes(function, *parameters):
    return tuple(inspect.signature(function).parameters)[: len(parameters)] == parameters


def weight():
    return Int8Weight.from_float(torch.ones(2, 2))


def guards_work():
    x = torch.ones(2, 2)
    check = _compat.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    others = x.T, x[:1], x.half(), torch._neg_view(x), nn.Parameter(x, False), x.to("meta")
    return check(x.clone()) and not any(map(check, others)) and not inside(torch.autocast("cpu"), lambda: check(x))


def sets_an_element():
    _compat.set_element(state := {}, ("a", "b"), 1)
    return state == {"a": {"b": 1}}


def adds_in_place():
    _compat.foreach_add_([count := torch.zeros(())], 1)
    return count == 1


def creates_adam_state():
    param = nn.Parameter(torch.ones(2))
    param.grad, optimizer = torch.ones(2), torch.optim.AdamW([param])
    _compat.init_adam_state(optimizer, optimizer.param_groups[0], [], [], [], [], [], [])
    return optimizer.state[param]["step"] == 0


def runs_state_dict_hooks():
    after_saving, before_loading = _compat.state_dict_hooks(module := nn.Module())
    after_saving["ours"] = lambda module, state, prefix, metadata: state.update(extra=1)
    before_loading["ours"] = lambda state, prefix, *_: state.pop("extra")
    return not module.load_state_dict(module.state_dict()).unexpected_keys


def module_with_a_buffer():
    (module := nn.Module()).register_buffer("cache", torch.ones(1), persistent=False)
    return module


def counting_flops():
    return FlopCounterMode(display=False)


c = _compat


def lists_the_post_hooks():
    (module := nn.ReLU()).register_load_state_dict_post_hook(print)
    return list(c.load_post_hooks(module).values()) == [print]


def assigns_one_modules_state():
    layer, weight, keys = nn.Linear(1, 1), nn.Parameter(torch.ones(1, 1)), c.IncompatibleKeys([], [])
    errors = c.load_own_state(layer, {"a.weight": weight, "a.other": weight}, "a.", {}, keys)
    return layer.weight is weight and not errors and keys == (["a.bias"], ["a.other"])


def finds_accelerates_hook():
    hooks = pytest.importorskip("accelerate.hooks")
    return c.accelerate_hook(hooks.add_hook_to_module(nn.ReLU(), hook := hooks.ModelHook())) is hook


def waits_for_the_backward_pass():
    calls, x = [], torch.ones((), requires_grad=True)
    c.after_backward(lambda: calls.append(x.grad))
    x.register_hook(lambda _: c.after_backward(lambda: calls.append(x.grad)))
    (3 * x).backward()
    return calls == [None, 3]


def transformers_config(**options):
    return pytest.importorskip("transformers").MixtralConfig(**options)


def selects_eager_kernels():
    config = transformers_config(attn_implementation="flex_attention", experts_implementation="grouped_mm")
    before = set(map(str, vars(config).values()))
    c.select_plain_kernels(config)
    return before - set(map(str, vars(config).values())) == {"flex_attention", "grouped_mm"}


def reads_the_environment():
    read = c.environment_reader("QTENSOR_TEST")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QTENSOR_TEST", "1")
        return read() and not c.environment_reader("QTENSOR_UNSET")()


def has_our_rewrite():
    patterns = importlib.import_module(c.INDUCTOR_PASSES).pass_patterns[-1]
    return len(patterns["call_function", torch.ops.qtensor.int8_linear.default]) == 1


CHECKS = {
    "selects_kernels": lambda: c.selects_kernels(transformers_config()) and not c.selects_kernels(nn.ReLU()),
    "select_plain_kernels": selects_eager_kernels,
    "after_backward": waits_for_the_backward_pass,
    "environment_reader": reads_the_environment,
    "INDUCTOR_PASSES": lambda: importlib.import_module(c.INDUCTOR_PASSES).post_grad_passes,
    "add_inductor_rewrite": has_our_rewrite,
    "state_dict_hooks": runs_state_dict_hooks,
    "accelerate_hook": finds_accelerates_hook,
    "TensorGuards": guards_work,
    "OpOverload": lambda: isinstance(torch.ops.aten.t.default, c.OpOverload),
    "flatten_state_dict": lambda: c.flatten_state_dict({"a": {"b": 1}}) == ({"a.b": 1}, {"a.b": ("a", "b")}),
    "set_element": sets_an_element,
    "make_subclass": lambda: type(c.make_subclass(nn.Parameter, torch.ones(1))) is nn.Parameter,
    "make_wrapper_subclass": lambda: c.make_wrapper_subclass(Int8Weight, (2, 3), storage_size=8).shape == (2, 3),
    "is_wrapper_subclass": lambda: c.is_wrapper_subclass(weight()) and not c.is_wrapper_subclass(torch.ones(1)),
    "disabled_torch_function": lambda: c.disabled_torch_function is nn.Parameter.__torch_function__,
    "no_torch_function": lambda: (
        not inside(c.no_torch_function(), lambda: torch.overrides.has_torch_function([weight()]))
    ),
    "no_torch_dispatch": lambda: inside(c.no_torch_dispatch(), lambda: torch.ones(2).sum() == 2),
    "no_dispatch_modes": lambda: (
        not inside(counting_flops(), lambda: inside(c.no_dispatch_modes(), c.dispatch_mode_count))
    ),
    "TorchDispatchMode": lambda: inside(c.TorchDispatchMode(), c.dispatch_mode_count) == 1,
    "dispatch_mode_count": lambda: inside(counting_flops(), c.dispatch_mode_count) == 1,
    "disable_dynamo": lambda: (
        not torch.compile(c.disable_dynamo(torch.compiler.is_dynamo_compiling), backend="eager")()
    ),
    "is_jit_tracing": lambda: called_under(trace, c.is_jit_tracing),
    "no_jit_tracing": lambda: not called_under(trace, lambda: inside(c.no_jit_tracing(), c.is_jit_tracing)),
    "is_autocast_enabled": lambda: inside(torch.autocast("cpu"), c.is_autocast_enabled) and not c.is_autocast_enabled(),
    "is_functorch_active": lambda: called_under(torch.vmap, c.is_functorch_active) and not c.is_functorch_active(),
    "rebuild_parameter": lambda: nn.Parameter(torch.ones(1)).__reduce_ex__(2)[0] is c.rebuild_parameter,
    "is_zero_tensor": lambda: c.is_zero_tensor(torch._efficientzerotensor(1)) and not c.is_zero_tensor(torch.zeros(1)),
    "int_mm": lambda: c.int_mm(*torch.full((2, 32, 32), 9, dtype=torch.int8))[0, 0] == 32 * 81,
    "is_forward_ad_active": lambda: inside(torch.autograd.forward_ad.dual_level(), c.is_forward_ad_active),
    "foreach_add_": adds_in_place,
    "version_of": lambda: c.version_of(torch.ones(1).add_(1)) == c.version_of(torch.ones(1)) + 1,
    "schema_of": lambda: c.schema_of(torch.ops.aten.add_.Tensor).arguments[0].is_write,
    "tree_leaves": lambda: c.tree_leaves({"a": (1, [2])}) == [1, 2],
    "tree_map_only": lambda: c.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0],
    "PYTREE_LOGGER": lambda: importlib.import_module(c.PYTREE_LOGGER).tree_leaves is c.tree_leaves,
    "EXTENSION_PATH": lambda: Path(c.EXTENSION_PATH).is_file(),
    "enable_amx": lambda: isinstance(c.enable_amx(), bool),
    "TO_COPY": lambda: c.TO_COPY(torch.ones(1), dtype=torch.half).dtype == torch.half,
    "PIN_MEMORY": lambda: arguments_of(c.PIN_MEMORY) == ["self", "device"],
    "UNSAFE_VIEW": lambda: c.UNSAFE_VIEW(torch.ones(2, 2), [4]).shape == (4,),
    "GROUPED_MM": lambda: arguments_of(c.GROUPED_MM) == ["self", "mat2", "offs", "bias", "out_dtype"],
    "ALLGATHER_BASE": lambda: arguments_of(c.ALLGATHER_BASE)[:3] == ["output_tensor", "input_tensor", "process_group"],
    "functional_collectives": lambda: len(arguments_of(c.functional_collectives.all_gather_into_tensor.default)) == 3,
    "WRAP_TENSOR_AUTOGRAD": lambda: len(arguments_of(c.WRAP_TENSOR_AUTOGRAD)) == 1,
    "SHARD_DIM_ALLTOALL": lambda: arguments_of(c.SHARD_DIM_ALLTOALL)[1:3] == ["gather_dim", "shard_dim"],
    "own_parameters": lambda: c.own_parameters(nn.Linear(1, 1, bias=False))["bias"] is None,
    "own_buffers": lambda: list(c.own_buffers(module_with_a_buffer())) == ["cache"],
    "own_modules": lambda: list(c.own_modules(nn.Sequential(nn.ReLU()))) == ["0"],
    "load_post_hooks": lists_the_post_hooks,
    "IncompatibleKeys": lambda: nn.ReLU().load_state_dict({}) == c.IncompatibleKeys([], []),
    "load_own_state": assigns_one_modules_state,
    "non_persistent_buffers": lambda: c.non_persistent_buffers(module_with_a_buffer()) == {"cache"},
    "STATE_DICT_METADATA": lambda: getattr(nn.BatchNorm1d(1).state_dict(), c.STATE_DICT_METADATA)[""]["version"] > 1,
    "check_graph_capture": lambda: c.check_graph_capture(torch.optim.AdamW(nn.Linear(1, 1).parameters())) is None,
    "init_adam_state": creates_adam_state,
    "get_fqns": lambda: c.get_fqns(torch.compile(nn.Linear(1, 1)), "_orig_mod.weight") == {"weight"},
    "StorageInfo": lambda: takes(c.StorageInfo, "relative_path", "offset", "length"),
    "DCP_METADATA_GLOBALS": lambda: all(
        hasattr(importlib.import_module(m), name) for m, name in c.DCP_METADATA_GLOBALS
    ),
    "PATHLIB_MODULES": lambda: pickle.dumps(Path(), 0).split(b"\n")[0][1:].decode() in c.PATHLIB_MODULES,
    "NUMBA_WITHOUT_RUNTIME": lambda: importlib.import_module("numba").njit(**c.NUMBA_WITHOUT_RUNTIME)(lambda: 1)(),
    "numba_internals": lambda: c.numba_internals()[0].alloca_once and len(c.numba_internals()[1]) == 3,
    "has_native_cpu_matmul": lambda: hasattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported"),
    "compiled_original": lambda: c.compiled_original(torch.compile(layer := nn.ReLU())) is layer,
}


def arguments_of(op):
    return [argument.name for argument in op._schema.arguments]


def sharded():
    return distribute_tensor(torch.ones(4, 3), init_device_mesh("cpu", (2,)), [Shard(0)])


def finds_the_offset():
    tensor = sharded()
    return c.local_shape_and_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1] == (2 * dist.get_rank(), 0)


def finds_fsdp1_parameters():
    model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
    return all(map(c.is_fsdp1, model.parameters()))


def finds_fsdp2_shards():
    model = fully_shard(nn.Linear(4, 3, bias=False), mesh=init_device_mesh("cpu", (2,)))
    return [shard.numel() for shard in c.detach_fsdp2_shards(model)] == [8]


def is_asynchronous():
    gathered = sharded().redistribute(placements=[dist.tensor.Replicate()], async_op=True).to_local()
    return isinstance(gathered, c.AsyncCollectiveTensor) and type(gathered.wait()) is torch.Tensor


CHECKS_ON_RANKS = {
    "AsyncCollectiveTensor": is_asynchronous,
    "local_tensor": lambda: c.local_tensor(sharded()).shape == (2, 3),
    "dtensor_spec": lambda: DTensor(torch.ones(2, 3), c.dtensor_spec(sharded()), requires_grad=False).shape == (4, 3),
    "local_shape_and_offset": finds_the_offset,
    "group_by_name": lambda: c.group_by_name(dist.group.WORLD.group_name).size() == 2,
    "group_by_ranks": lambda: c.group_by_ranks("", [0, 1], 2).size() == 2,
    "default_store": lambda: isinstance(c.default_store(), dist.Store),
    "object_collective_device": lambda: str(c.object_collective_device(None)) == "cpu",
    "is_fsdp1": finds_fsdp1_parameters,
    "detach_fsdp2_shards": finds_fsdp2_shards,
}


def test_every_name_has_a_check():
    tree = syntax_trees()[Path("_compat.py")]
    assigned = (name for node in tree.body if isinstance(node, ast.Assign) for name in defined_names(node))
    functions = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    exported = (alias.name for alias in ast.walk(tree) if isinstance(alias, ast.alias) and alias.asname == alias.name)
    assert {*assigned, *functions, *exported} == {*CHECKS, *CHECKS_ON_RANKS}


def check(name):
    assert (CHECKS | CHECKS_ON_RANKS)[name](), f"What _compat.{name} names has changed in torch {torch.__version__}."


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CHECKS)
def test_a_private_name_still_works(name):
    check(name)


@pytest.mark.parametrize("name", CHECKS_ON_RANKS)
def test_a_private_distributed_name_still_works(ranks, name):
    ranks.run(2, check, name)


def test_the_private_methods_that_we_define_for_pytorch_are_still_called():
    assert "_apply" in ParallelStyle.__abstractmethods__
    cache = importlib.import_module("torch._functorch._aot_autograd.autograd_cache")
    assert torch.__version__ < "2.12" or "_stable_hash_for_caching" in inspect.getsource(cache)
