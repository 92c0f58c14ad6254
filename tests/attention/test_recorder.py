import logging
import multiprocessing
import os
import signal

import pytest
import safetensors.torch
import torch

from qtensor import ScaleRecorder, load_scales

LAYERS = [0, 2]


def values(layer, rank, update):
    return torch.randn(5, 2, 8, generator=torch.Generator().manual_seed(100 * layer + 10 * rank + update)) * (1 + rank)


def expected(layer, ranks=2, updates=3):
    by_rank = [torch.cat([values(layer, rank, update) for update in range(updates)]) for rank in range(ranks)]
    return torch.cat(by_rank, dim=1).abs().amax(dim=0) / 127


def serve(pipe, path, rank, gain, run_id):
    """Run a rank that makes one update for each message."""
    options = {"rank": rank, "world_size": 2, "path": path, "every": 3, "run_id": run_id}
    recorders, update = [ScaleRecorder(layer, LAYERS, **options) for layer in LAYERS], 0
    while pipe.send("ready") or (order := pipe.recv()) != "stop":
        if order == "die while writing":
            safetensors.torch.save_file = lambda _, staged: (
                staged.write_bytes(b"cut"),
                os.kill(os.getpid(), signal.SIGKILL),
            )
        for layer, recorder in zip(LAYERS, recorders, strict=True):
            recorder.update(gain * values(layer, rank, update))
        update += 1


@pytest.fixture
def start(tmp_path):
    context, processes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["qtensor"])

    def start(rank, gain=1, run_id=None):
        pipe, theirs = context.Pipe()
        processes.append(
            process := context.Process(target=serve, args=(theirs, tmp_path / "scales.pt", rank, gain, run_id))
        )
        process.start()
        theirs.close()
        pipe.recv()

        def order(*messages):
            for message in messages:
                pipe.send(message)
                pipe.recv() if message == "update" else process.join()

        return order

    yield start
    for process in processes:
        process.kill()
        process.join()


def assert_merged(path):
    merged = torch.load(path, weights_only=True)
    torch.testing.assert_close(merged, {f"layer_{layer}": expected(layer) for layer in LAYERS})


def test_the_file_appears_once_the_slowest_rank_has_reported(tmp_path, start):
    fast, slow = start(0), start(1)
    fast("update", "update", "update", "stop")
    slow("update", "update")
    assert not (tmp_path / "scales.pt").exists()
    slow("update")
    assert_merged(tmp_path / "scales.pt")


@pytest.mark.parametrize("survivor_lives", [False, True])
def test_parts_of_a_run_that_was_killed_mid_write_are_never_mixed_in(tmp_path, start, survivor_lives):
    survivor, victim = start(0, gain=1000), start(1, gain=1000)
    survivor("update", "update", "update", *["stop"] * (not survivor_lives))
    victim("update", "update", "die while writing")
    second = start(1)
    second("update", "update", "update")
    assert not (tmp_path / "scales.pt").exists()
    start(0)("update", "update", "update")
    assert_merged(tmp_path / "scales.pt")


def test_a_run_id_joins_ranks_that_are_not_alive_together(tmp_path, start):
    start(1, gain=1000, run_id="earlier")("update", "update", "update", "stop")
    start(0, run_id="now")("update", "update", "update", "stop")
    start(1, run_id="now")("update", "update", "update", "stop")
    assert_merged(tmp_path / "scales.pt")


@pytest.mark.parametrize("name", ["scales.pt", "scales.safetensors"])
def test_ranks_that_share_a_head_get_its_scale(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setenv("QTENSOR_SCALES_PATH", str(path := tmp_path / name))
    with caplog.at_level(logging.INFO, "qtensor"):
        for rank, magnitude in enumerate([1, 1, 100, 100]):
            recorder = ScaleRecorder(0, 1, rank=rank, world_size=4, kv_heads=2, every=1)
            recorder.update(torch.tensor([magnitude, torch.nan, -torch.inf]).view(3, 1, 1).expand(3, 1, 8))
    assert "3 of 4 parts" in caplog.text
    for world_size, magnitudes in {1: [[1, 100]], 2: [[1], [100]], 4: [[1], [1], [100], [100]]}.items():
        for rank, own in enumerate(magnitudes):
            scale = load_scales(path, rank, world_size)["layer_0"]
            torch.testing.assert_close(scale, torch.tensor(own)[:, None].expand(-1, 8) / 127)
    with pytest.raises(ValueError, match="2 KV heads cannot be split over 3 ranks"):
        load_scales(path, 0, 3)


def test_recording_is_off_without_a_path_or_when_the_file_exists(tmp_path, monkeypatch):
    monkeypatch.delenv("QTENSOR_SCALES_PATH", raising=False)
    (path := tmp_path / "scales.pt").write_bytes(b"kept")
    for recorder in (ScaleRecorder(0, 1, every=1), ScaleRecorder(0, 1, every=1, path=path)):
        recorder.update(torch.ones(1, 2, 8))
        assert not recorder.enabled
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"kept"


def test_files_of_other_writers_load(tmp_path):
    repeated = torch.tensor([1.0, 1, 9, 9])[:, None].expand(4, 8)
    torch.save({"3": repeated, "mtp.0": repeated}, tmp_path / "scales.pt")
    scales = load_scales(tmp_path / "scales.pt", 1, 2, kv_heads=2)
    assert list(scales) == ["layer_3", "mtp.0"] and scales["layer_3"].tolist() == [[9] * 8]


@pytest.mark.parametrize("contents", [{"layer_0": torch.zeros(2, 8)}, {"layer_0": torch.ones(3)}, [], None])
def test_a_bad_file_is_refused_by_name(tmp_path, contents):
    torch.save(contents, path := tmp_path / "scales.pt")
    if contents is None:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"scales\.pt"):
        load_scales(path)
