import argparse

import pytest

from qtensor import Int8DynamicConfig, Int8StaticConfig
from qtensor.cli import quantize
from qtensor.cli.recipe import make_config, without_refused_advice
from qtensor.cli.terminal import in_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Try rotate=True, dynamic_fraction=1, which gave 0.1.", "Try --rotate --dynamic-fraction 1, which gave 0.1."),
        ("Try skip=['*.mlp', 'a.b'], which helps.", "Try --skip '*.mlp' --skip a.b, which helps."),
        ("Try smooth=True, or list it in skip=.", "Try --smooth true, or list it in --skip."),
        ("Try rotate=False.", "Try --no-rotate."),
        ("/runs/no_skip=1/model is missing", "/runs/no_skip=1/model is missing"),
        ("/runs/rotate=True/model is missing", "/runs/rotate=True/model is missing"),
    ],
)
def test_options_are_spelled_as_flags(message, expected):
    assert in_flags(message) == expected


def test_advice_is_only_what_the_format_takes():
    report = "KL 0.3\nTry rotate=True, which gave 0.1.\nTry dynamic_fraction=1, which gave 0.2."
    assert without_refused_advice(report, "qtensor") == report
    assert without_refused_advice(report, "ascend") == "KL 0.3\nTry dynamic_fraction=1, which gave 0.2."


@pytest.mark.parametrize(
    ("flags", "kind", "calibration", "rotation"),
    [
        ("", Int8DynamicConfig, "random", 128),
        ("--smooth 0.8 --rotate 16", Int8DynamicConfig, "random", 16),
        ("--smooth false", Int8DynamicConfig, None, 128),
        ("--smooth false --no-rotate", Int8DynamicConfig, None, 1),
        ("--rotate false", Int8DynamicConfig, "random", 1),
        ("--format compressed-tensors", Int8DynamicConfig, "random", 1),
        ("--format compressed-tensors --smooth false --no-rotate", Int8DynamicConfig, None, 1),
        ("--format ascend", Int8DynamicConfig, "random", 1),
        ("--calibration a", Int8DynamicConfig, ["batch"], 128),
        ("--calibration a --smooth false", Int8DynamicConfig, None, 128),
        ("--calibration a --smooth false --kv-cache", Int8DynamicConfig, ["batch"], 128),
        ("--calibration a --format compressed-tensors", Int8DynamicConfig, ["batch"], 1),
        ("--calibration a --format ascend --dynamic", Int8DynamicConfig, ["batch"], 1),
        ("--calibration a --format ascend", Int8StaticConfig, ["batch"], 1),
        ("--calibration a --static", Int8StaticConfig, ["batch"], 1),
        ("--calibration a --symmetric", Int8StaticConfig, ["batch"], 1),
        ("--calibration a --dynamic-fraction 0", Int8StaticConfig, ["batch"], 1),
    ],
)
def test_flags_choose_the_scales_the_data_and_the_rotation(flags, kind, calibration, rotation):
    quantize.add_arguments(parser := argparse.ArgumentParser())
    config = make_config(parser.parse_args(["model", "-o", "out", *flags.split()]), ["batch"])
    assert (type(config), config.calibration, config._rotation) == (kind, calibration, rotation)
