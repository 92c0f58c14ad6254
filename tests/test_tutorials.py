import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = Path(__file__).parent.parent / "tutorials"
pytest.importorskip("transformers")


def test_the_quickstart_runs_on_a_tiny_model_when_the_hub_is_out_of_reach(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, TUTORIALS / "quickstart.py"], env=offline, text=True, cwd=tmp_path
    )
    assert "hub is out of reach" in output and "the same bits" in output and "Quantized 14 layers" in output
    start, fp32, ours, _, int8 = map(float, re.findall(r"perplexity (?:of )?([\d.]+)", output))
    assert ours < start and ours == pytest.approx(fp32, rel=0.01) and int8 == pytest.approx(ours, rel=0.02)


def test_the_lora_tutorial_keeps_its_gain_through_the_merge_and_the_export(tmp_path):
    pytest.importorskip("peft")
    output = subprocess.check_output([sys.executable, TUTORIALS / "lora_int8.py", tmp_path / "out", "--toy"], text=True)
    base, tuned, merged, exported = map(float, re.findall(r"loss ([\d.]+)", output))
    assert tuned < base - 0.1 and max(merged, exported) < tuned + 0.1 * (base - tuned)


def test_the_muon_tutorial_learns_in_under_five_bytes_per_parameter():
    output = subprocess.check_output([sys.executable, TUTORIALS / "muon.py", "--toy", "--lr", "3e-3"], text=True)
    before, size, after = map(float, re.findall(r"\d+\.\d+", output))
    assert after < before - 1 and size < 5


def test_the_diffusion_tutorial_keeps_its_image_through_int8_a_lora_and_a_save(tmp_path):
    pytest.importorskip("diffusers")
    output = subprocess.check_output([sys.executable, TUTORIALS / "diffusion.py", tmp_path], text=True)
    int8, effect, fused, reloaded = map(float, re.findall(r"(\d+\.\d+)%", output))
    assert int8 < 1 and fused < effect / 3 and reloaded == 0 and (tmp_path / "flux-int8.safetensors").exists()


def test_a_killed_fsdp2_job_resumes_on_three_ranks(tmp_path):
    def launch(ranks, *options):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        command = [*torchrun, *rendezvous, TUTORIALS / "fsdp2_resume.py", tmp_path, "--toy", *options]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=300, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        )
        return done.returncode, {
            int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", done.stdout)
        }

    (killed, before), (finished, after) = launch(2, "--kill-after", "6"), launch(3)
    assert killed and not finished and list(before) == [1, 2, 3, 4, 5, 6] and list(after) == [5, 6, 7, 8]
    assert after[6] == pytest.approx(before[6], abs=2e-4)
