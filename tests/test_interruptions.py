"""Ctrl-C or SIGKILL at any line of a save, a load, a resume or a step loses nothing and tears nothing.

QTENSOR_INTERRUPTIONS is the number of seeded trials of each test. With `all`, every line is tried in turn.
"""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import qtensor
from qtensor.checkpoint.async_save import worker
from qtensor.io.atomic import replacing_folder
from tests.checkpoint.helpers import assert_same, backward, build, save_in_process, state_of, train, values_in
from tests.formats.helpers import contents
from tests.interrupts import count_lines, interrupted
from tests.tiny_models import activations, llama, mlp

TRIALS = os.environ.get("QTENSOR_INTERRUPTIONS", "8")

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def lines_to_try(action):
    """Run `action`, and choose among the lines that it executes: each source line is as likely as any other."""
    visits, counter = {}, itertools.count()

    def record():
        frame = sys._getframe(2).f_back
        visits.setdefault((frame.f_code.co_filename, frame.f_lineno), []).append(next(counter))

    count_lines(action, record)
    rng, places = random.Random(0), list(visits.values())
    if TRIALS == "all":
        return sorted({rng.choice(numbers) for numbers in places} | {numbers[-1] for numbers in places})
    rng.shuffle(places)
    return [rng.choice(numbers) for numbers in itertools.islice(itertools.cycle(places), int(TRIALS))]


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def in_child(action):
    """Run `action` in a forked child that must be killed, and wait for its own children too."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            action()
        finally:
            os._exit(1)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def stop_at(line, action, how):
    """Return the interrupt, whose traceback keeps the interrupted frames alive, as in a handler or a notebook."""
    interrupt = KeyboardInterrupt()

    def ctrl_c():
        raise interrupt

    if how == "kill":
        in_child(lambda: (interrupted(action, line, kill), kill()))
    else:
        interrupted(action, line, ctrl_c)
    return interrupt


@pytest.fixture(scope="module")
def warm():
    """A process with one thread, which is safe to fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qtensor", "torch._dynamo", "torch.distributed.checkpoint.state_dict"])
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        yield lambda *call: pool.submit(*call).result()


def overwrite_folders(write, how, root):
    models = [llama(num_hidden_layers=1, initializer_range=spread) for spread in (0.05, 0.1)]
    for model, name in zip(models, ("old", "new"), strict=True):
        qtensor.quantize_(model, qtensor.Int8DynamicConfig())
        write(model, root / name)
    versions, folder = [contents(root / "old"), contents(root / "new")], root / "place" / "out"
    shutil.copytree(root / "old", folder)
    action = functools.partial(write, models[1], folder, overwrite=True)
    for line in lines_to_try(action):
        shutil.rmtree(folder.parent)
        shutil.copytree(root / "old", folder)
        interrupt = stop_at(line, action, how)
        assert contents(folder) in versions or (how == "kill" and not folder.exists()), line
        folder.mkdir(exist_ok=True)
        with pytest.raises(ZeroDivisionError), replacing_folder(folder, overwrite=True):
            raise ZeroDivisionError
        assert contents(folder) in versions and os.listdir(folder.parent) == ["out"], line
        del interrupt


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
@pytest.mark.parametrize("write", [qtensor.save, qtensor.export], ids=["save", "export"])
def test_soak_an_overwrite_leaves_the_old_folder_or_the_new(write, how, warm, tmp_path):
    warm(overwrite_folders, write, how, tmp_path)


class ForkedProcess:
    """Stands in for the `Popen` of a checkpoint worker, whose imports would take seconds."""

    def __init__(self, command, **_):
        self.pid, self.code = os.fork(), None
        if not self.pid:
            try:
                worker.serve(int(command[3]), int(command[4]))
            finally:
                os._exit(1)

    def poll(self):
        return self.code

    def kill(self):
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.code is None:
            self.code = os.waitpid(self.pid, 0)[1]
        return self.code


def new_checkpointer(run, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker.subprocess, "Popen", ForkedProcess)
        return qtensor.AsyncCheckpointer(qtensor.fuse_(*run), **options)


def assert_holds_its_step(folder, states):
    run, extra = build(seed=1), {}
    qtensor.resume(folder, *run, extra=extra)
    assert extra["step"] == int(folder.name)
    assert_same(state_of(*run), states[extra["step"]])


def interrupt_async_saves(rebuild, root):
    run, twin, steps, states = build(), build(), itertools.count(), {}
    checkpointer = new_checkpointer(run)

    def next_save():
        step = next(steps)
        for pair in (run, twin):
            train(*pair, [step])
        states[step] = state_of(*twin)
        if rebuild:  # the old slot is still in use, so the buffer is rebuilt
            states["held"], run[0].gate.weight.data = run[0].gate.weight.data, run[0].gate.weight.data.clone()
        return lambda: checkpointer.save(root / str(step), extra={"step": step, "rng": torch.ones(step % 3 + 1)})

    for line in lines_to_try(next_save()):
        stop_at(line, next_save(), "ctrl-c")
        last = next_save()().result(60)
        assert qtensor.latest_checkpoint(root) == last and torch.is_grad_enabled(), line
        for folder in root.iterdir():
            assert_holds_its_step(folder, states)
            shutil.rmtree(folder)
    checkpointer.close()


def test_soak_each_folder_holds_one_instant_after_ctrl_c_in_an_asynchronous_save(warm, tmp_path):
    warm(interrupt_async_saves, False, tmp_path)


def test_ctrl_c_in_a_save_that_rebuilds_the_buffer_harms_neither_training_nor_later_saves(warm, tmp_path):
    warm(interrupt_async_saves, True, tmp_path)


def signal_async_saves(root):
    """A real signal also arrives inside the standard library's locks."""
    model, rng, numbers = nn.Linear(2, 2), random.Random(0), itertools.count()
    checkpointer = new_checkpointer([model])

    def save():
        model.bias.data.fill_(number := next(numbers))
        checkpointer.save(root / str(number))

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(100):
        checkpointer.save(root / "idle").exception(60)
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-3))
            save()
            signal.setitimer(signal.ITIMER_REAL, 0)
        model.bias.data.fill_(-1)
    checkpointer.close()
    for folder in root.glob("[0-9]*"):
        dcp.load(state := {"model": {"bias": torch.zeros(2)}}, checkpoint_id=folder)
        assert state["model"]["bias"].tolist() == [int(folder.name)] * 2
    return len(list(root.glob("[0-9]*")))


def test_real_signals_in_an_asynchronous_save_neither_hang_nor_tear_it(warm, tmp_path):
    assert warm(signal_async_saves, tmp_path)


def kill_trainers(target, root):
    """Launch one run again and again. It must go on from its last finished save, with an uninterrupted run's bits."""
    twin, states = build(), {}

    def session(parent, run_target):
        """Resume, take three steps, and save each while earlier saves are being written."""
        run, state = build(), {"step": -1}
        qtensor.resume(parent, *run, extra=state)
        checkpointer = new_checkpointer(run, keep=1)
        steps = range(state["step"] + 1, state["step"] + 4)
        for step in steps:
            backward(run[0], step)
            save = functools.partial(checkpointer.save, parent / str(step), extra={"step": step})
            for name, action in (("step", run[1].step), ("save", save)):
                result = run_target(action, checkpointer) if (name, step) == (target, steps[-1]) else action()
            run[1].zero_grad()
        checkpointer.close()
        return result

    def die_at(line, action, checkpointer):
        def kill_job():
            if line % 2:  # as when the machine is lost, a moment later
                time.sleep(random.Random(line).random() * 0.05)
                checkpointer._worker.process.kill()
            kill()

        interrupted(action, line, kill_job)
        kill_job()

    chosen = []
    session(root / "count", lambda action, _: chosen.extend(lines_to_try(action)))
    last = -1
    for line in chosen:
        in_child(functools.partial(session, root / "run", functools.partial(die_at, line)))
        for step in range(len(states), last + 4):
            train(*twin, [step])
            states[step] = state_of(*twin)
        folders = list(root.glob("run/[!.]*"))
        for folder in folders:
            assert_holds_its_step(folder, states)
        earlier, last = last, int(qtensor.latest_checkpoint(root / "run").name)
        assert last > earlier and len(folders) <= 2, line


@pytest.mark.parametrize("target", ["save", "step"])
def test_soak_a_killed_trainer_resumes_from_a_checkpoint_of_one_instant(target, warm, tmp_path):
    warm(kill_trainers, target, tmp_path)


def interrupt_resumes(how, root):
    train(*(saved := build()), range(2))
    folder = save_in_process(qtensor.fuse_(*saved), root / "2", extra={"step": 2})
    files, states = contents(folder), {0: state_of(*build(seed=1)), 2: state_of(*saved)}

    def launch():
        run, extra = build(seed=1), {"step": 0}
        state_of(*run)  # which creates the optimizer's state
        return run, extra, functools.partial(qtensor.resume, root, *run, extra=extra)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in lines_to_try(launch()[2]):
        run, extra, action = launch()
        if how == "kill":
            stop_at(line, action, how)
        else:
            interrupted(action, line, functools.partial(signal.raise_signal, signal.SIGINT))
        assert_same(state_of(*run), states[extra["step"]])
        assert action() == folder and contents(folder) == files and torch.is_grad_enabled(), line
        assert_same(state_of(*run), states[2])


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_soak_a_resume_is_whole_or_not_begun(how, warm, tmp_path):
    warm(interrupt_resumes, how, tmp_path)


def interrupt_steps():
    def prepared():
        run = build()
        qtensor.fuse_(*run)
        train(*run, [0])
        backward(run[0], 1)
        return run

    run = prepared()
    before = state_of(*run)
    lines, after = lines_to_try(run[1].step), state_of(*run)
    for line in lines:
        run = prepared()
        stop_at(line, run[1].step, "ctrl-c")
        found = state_of(*run)
        assert_same(found, before if torch.equal(found["model.gate.bias"], before["model.gate.bias"]) else after)


def test_soak_a_step_is_whole_or_not_taken(warm):
    warm(interrupt_steps)


def interrupt_closes(root):
    run = build()
    expected = {0: state_of(*run)}

    def saving():
        checkpointer = new_checkpointer(run)
        checkpointer.save(root / "0", extra={"step": 0})
        return checkpointer

    for line in lines_to_try(saving().close):
        shutil.rmtree(root / "0")
        checkpointer = saving()
        stop_at(line, checkpointer.close, "ctrl-c")
        checkpointer.close()
        assert checkpointer._worker.process.poll() is not None, line
        assert_holds_its_step(root / "0", expected)


def test_ctrl_c_in_close_does_not_lose_the_last_save(warm, tmp_path):
    warm(interrupt_closes, tmp_path)


def test_measured_scales_are_the_old_file_or_the_new(tmp_path):
    configs = [qtensor.calibrate(mlp(), qtensor.Int8StaticConfig(activations(seed=seed))) for seed in (0, 1)]
    path, versions = tmp_path / "scales.safetensors", []
    for config in configs:
        config.save(path)
        versions.append(path.read_bytes())
    for line in range(count_lines(lambda: configs[1].save(path))):
        configs[0].save(path)
        interrupted(lambda: configs[1].save(path), line)
        assert path.read_bytes() in versions and os.listdir(tmp_path) == [path.name], line


def test_an_interrupted_load_of_an_optimizer_is_whole_or_not_begun(tmp_path):
    def trained(steps):
        train(*(run := build()), range(steps))
        return run[1]

    qtensor.save(saved := trained(2), tmp_path)
    states = [values_in(optimizer.state_dict()) for optimizer in (trained(1), saved)]
    for line in lines_to_try(functools.partial(qtensor.load, trained(1), tmp_path)):
        interrupted(functools.partial(qtensor.load, optimizer := trained(1), tmp_path), line)
        found = values_in(optimizer.state_dict())
        assert_same(found, states[int(found["state.0.step"]) - 1])


class Counted(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


def mixed_model(seed, quantized):
    """Loading one into another copies in place, changes a dtype, replaces a weight and sets extra state."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), Counted(4, 4, dtype=(torch.half, torch.float)[seed]))
    model[2].count = seed
    for layer in model[:quantized]:
        qtensor.quantize_(layer, qtensor.Int8DynamicConfig())
    return model


def test_an_interrupted_load_leaves_the_model_as_it_was_until_it_is_complete(tmp_path):
    qtensor.save(saved := mixed_model(1, 2), tmp_path)
    model, outcomes = mixed_model(0, 1), []
    before, after = values_in(model.state_dict()), values_in(saved.state_dict())
    total = count_lines(lambda: qtensor.load(mixed_model(0, 1), tmp_path))
    for line in range(total)[::-1][:: 1 if TRIALS == "all" else 7]:
        parameters = [(param, param.requires_grad) for param in model.parameters()]
        was_interrupted = interrupted(functools.partial(qtensor.load, model, tmp_path), line)
        is_loaded = model[2].count == 1
        assert_same(values_in(model.state_dict()), after if is_loaded else before)
        if is_loaded:
            model = mixed_model(0, 1)
        else:
            now = [(id(param), param.requires_grad) for param in model.parameters()]
            assert now == [(id(param), flag) for param, flag in parameters]
        outcomes += [is_loaded] * was_interrupted
    assert len(outcomes) > 50 and sum(outcomes) <= 10  # the lines that return
    assert torch.is_grad_enabled() and gc.isenabled()
