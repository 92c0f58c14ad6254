import pytest

from qtensor.cli.recipe import without_refused_advice
from qtensor.cli.terminal import in_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Try rotate=True, dynamic_fraction=1, which gave 0.1.", "Try --rotate --dynamic-fraction 1, which gave 0.1."),
        ("Try skip=['*.mlp', 'a.b'], which helps.", "Try --skip '*.mlp' --skip a.b, which helps."),
        ("Try smooth=True, or list it in skip=.", "Try --smooth true, or list it in --skip."),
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
