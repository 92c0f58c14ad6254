import torch

import qtensor
from tests.formats.helpers import read_json, stored

TOKENS = torch.randint(3, 128, (5 * 31,), generator=torch.Generator().manual_seed(0))
# The middle one is held out, so it comes last.
SEQUENCES = [torch.cat([torch.tensor([1]), sequence])[None] for sequence in TOKENS.view(5, -1)[[0, 1, 3, 4, 2]]]


def assert_same_state(actual, expected):
    """Both models have the same tensors, down to each code and scale."""

    def plain_tensors(model):
        tensors = {}
        for name, tensor in model.state_dict().items():
            inner = tensor._inner if isinstance(tensor, qtensor.Int8Weight) else {"": tensor}
            tensors |= {f"{name} {field}": value for field, value in inner.items()}
        return tensors

    torch.testing.assert_close(plain_tensors(actual), plain_tensors(expected), rtol=0, atol=0)


def assert_same_export(actual, expected):
    torch.testing.assert_close(stored(actual), stored(expected), rtol=0, atol=0)
    for path in expected.glob("*.json"):
        assert read_json(actual / path.name) == read_json(path)
