"""Each kind of quantized tensor has its own format version."""

import pytest
import torch

from qtensor import Int8Weight, OptimState8bit
from qtensor.tensors import pickling


@pytest.fixture
def renamed_scale(monkeypatch):
    """As if version 2 of Int8Weight had renamed `step` to `scale`."""
    monkeypatch.setattr(Int8Weight, "_stored_version", 2)
    monkeypatch.setattr(Int8Weight, "_upgrades", {1: lambda fields: fields | {"scale": fields["step"]}})


def test_an_earlier_version_is_upgraded_and_the_other_kind_keeps_its_own(renamed_scale):
    weight = Int8Weight.from_float(torch.randn(4, 8))
    _, (kind, version, fields) = weight.__reduce_ex__(2)
    assert version == 2 and torch.equal(pickling.rebuild(kind, 2, fields), weight)
    fields["step"] = fields.pop("scale")
    assert torch.equal(pickling.rebuild(kind, 1, fields), weight)

    _, (kind, version, fields) = OptimState8bit.zeros((4, 8)).__reduce_ex__(2)
    assert version == 1
    with pytest.raises(ValueError, match=r"version 3.*OptimState8bit up to version 2"):
        pickling.rebuild(kind, 3, fields)


@pytest.mark.parametrize(("kind", "version"), [("Int8Weight", 0), ("Int8Weight", "1"), ("Int4Weight", 1)])
def test_an_unknown_kind_or_version_is_refused(kind, version):
    with pytest.raises(ValueError, match=f"kind '{kind}' in format version {version!r}"):
        pickling.rebuild(kind, version, {})
