from collections import Counter

import pytest
import torch
from torch import nn

import qtensor
from tests import tiny_diffusers
from tests.tiny_models import relative_error


def test_a_pipeline_is_calibrated_from_prompts_and_the_report_gives_the_error_of_its_output(tmp_path):
    pytest.importorskip("diffusers")
    pipe = tiny_diffusers.pipeline()
    with qtensor.record_inputs(pipe.transformer) as batches, torch.inference_mode():
        images = [tiny_diffusers.generate(pipe, prompt, steps=3) for prompt in ("a red fox", "the sea")]
    assert len(batches) == 6 and len({float(batch.kwargs["timestep"]) for batch in batches}) == 3
    config = qtensor.Int8DynamicConfig(calibration=batches)
    qtensor.calibrate(pipe.transformer, config).save(tmp_path / "scales")
    assert repr(qtensor.Int8MeasuredConfig.load(tmp_path / "scales"))  # ConvRot's smoothing has signs
    report = qtensor.quantize_(pipe.transformer, config)
    assert 0 < report.output_error < 0.02 and str(report).startswith("Output error")
    assert relative_error(tiny_diffusers.generate(pipe, steps=3), images[0]) < 0.02


@pytest.mark.parametrize("period", [2, 4, 8, 28, 50, 56, 100])
def test_the_sample_spans_the_prompts_the_timesteps_and_both_halves_of_the_guidance(period):
    model, calls = nn.Identity(), 800
    with qtensor.record_inputs(model) as batches:
        for call in range(calls):
            model(call)
    kept = [batch.args[0] for batch in batches]
    assert len(kept) == 32 and kept == sorted(kept)
    parts = min(4, period)
    for shares in (
        Counter(call * 4 // calls for call in kept),
        Counter(call % period * parts // period for call in kept),
    ):
        assert len(shares) >= parts and min(shares.values()) >= 3


def test_the_batches_are_copies_that_fit_the_limit_and_the_hook_is_removed():
    model, x = nn.Identity(), torch.zeros(250)
    with qtensor.record_inputs(model, max_bytes=5500) as batches:
        for _ in range(50):
            model(x.add_(1))
    assert len(batches) == len({float(batch.args[0][0]) for batch in batches}) == 5
    assert not model._forward_pre_hooks


def test_a_pipeline_or_a_model_that_was_not_called_is_refused():
    with pytest.raises(TypeError, match="pipeline's transformer"), qtensor.record_inputs(object()):
        pass
    with pytest.raises(ValueError, match="Identity was never called"), qtensor.record_inputs(nn.Identity()):
        pass
