import torch

from qtensor.tensors.inner import InnerSpec, InnerSpecs

EXPERT, OUT, IN = range(3)
EXPERTS = InnerSpecs(
    codes=InnerSpec(torch.int8, (EXPERT, OUT, IN), padding=0),
    scale=InnerSpec(torch.float32, (EXPERT, OUT), padding=1),
    smoothing=InnerSpec(torch.float32, (EXPERT, IN), padding=1),
    gain=InnerSpec(torch.float32, (), padding=1),
)


def decode(inner):
    return inner["codes"] * inner["scale"][:, :, None] * inner["smoothing"][:, None, :] * inner["gain"]


def test_declarations_alone_slice_join_and_pad_a_weight_with_a_leading_dimension():
    inner = {name: (torch.rand(spec.shape((3, 4, 5))) * 100).to(spec.dtype) for name, spec in EXPERTS.items()}
    for axis in (EXPERT, OUT, IN):
        indices = [tuple(part if dim == axis else slice(None) for dim in range(3)) for part in (slice(2), slice(2, 9))]
        parts = [EXPERTS.select(inner, index) for index in indices]
        assert all(torch.equal(decode(part), decode(inner)[index]) for part, index in zip(parts, indices, strict=True))
        assert torch.equal(decode(EXPERTS.join(parts, axis, shared=parts[0])), decode(inner))
    padded = EXPERTS.pad(inner, [(0, 1), (2, 0), (1, 3)])
    assert torch.equal(decode(padded), torch.nn.functional.pad(decode(inner), (1, 3, 2, 0, 0, 1)))
