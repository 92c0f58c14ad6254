"""Random sequences of ops on a quantized tensor, beside the same on a plain one."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.optim.helpers import reloaded

seeds = st.integers(0, 2**16)
DUPLICATES = [torch.clone, copy.deepcopy, reloaded, lambda tensor: tensor.to("cpu", copy=True)]


class BesidePlain(RuleBasedStateMachine):
    """`pairs` holds quantized tensors with their plain twins. The first pair is the base that the views share."""

    write_tolerance: float  # as a share of the base's largest value

    def make(self, data):
        raise NotImplementedError

    @initialize(data=st.data(), seed=seeds)
    def start(self, data, seed):
        torch.manual_seed(seed)
        self.restart(self.make(data))

    def restart(self, base):
        self.pairs = [(base, base.dequantize())]

    def pick(self, data):
        ours, plain = data.draw(st.sampled_from(range(len(self.pairs))).map(self.pairs.__getitem__))
        return ours, plain, data.draw(st.integers(-plain.ndim, plain.ndim - 1)) if plain.ndim else None

    @precondition(lambda self: len(self.pairs) < 6)
    @rule(data=st.data())
    def take_a_view(self, data):
        ours, plain, dim = self.pick(data)
        views = [torch.detach, lambda t: t.unsqueeze(0), torch.squeeze]
        if dim is not None and plain.numel():
            start = data.draw(st.integers(0, plain.shape[dim] - 1))
            length = data.draw(st.integers(0, plain.shape[dim] - start))
            views += [lambda t: t.narrow(dim, start, length), lambda t: t.select(dim, start), lambda t: t[::2]] * 2
            views += [
                lambda t: t.transpose(0, dim),
                lambda t: t.chunk(3, dim)[-1],
                lambda t: t.split(start + 1, dim)[0],
            ]
        if plain.is_contiguous():
            views += [lambda t: t.view(-1), lambda t: t.reshape(1, t.numel())]
        view = data.draw(st.sampled_from(views))
        self.pairs.append((view(ours), view(plain)))

    @rule(data=st.data(), seed=seeds)
    def write_through_a_view(self, data, seed):
        ours, plain, _ = self.pick(data)
        values = torch.rand(plain.shape, generator=torch.Generator().manual_seed(seed)).to(plain.dtype)
        writes = [lambda t: t.copy_(values), lambda t: t.mul_(0.5), lambda t: t.lerp_(values, 0.3), torch.zero_]
        writes += [lambda t: t.fill_(0.25), lambda t: torch.add(values, 1, out=t)]
        write, base = data.draw(st.sampled_from(writes)), self.pairs[0]
        before = base[1].abs().max()
        assert write(ours) is ours
        write(plain)
        tolerance = self.write_tolerance * max(before, base[1].abs().max())
        torch.testing.assert_close(base[0].dequantize(), base[1], rtol=0, atol=float(tolerance))
        base[1].copy_(base[0].dequantize())

    @rule(data=st.data(), duplicate=st.sampled_from(DUPLICATES))
    def a_copy_is_exact_and_independent(self, data, duplicate):
        ours, plain, _ = self.pick(data)
        twin = duplicate(ours)
        assert torch.equal(twin, plain)
        twin.zero_()

    @rule(data=st.data())
    def joining_and_padding_are_exact(self, data):
        ours, plain, dim = self.pick(data)
        if dim is not None and plain.numel():
            assert torch.equal(torch.cat(ours.chunk(3, dim), dim), plain)
            widths = [0, 0] * (plain.ndim - 1 - dim % plain.ndim) + [0, 3]
            assert torch.equal(F.pad(ours, widths), F.pad(plain, widths))

    @rule(data=st.data())
    def other_ops_read_the_values(self, data):
        ours, plain, _ = self.pick(data)
        for read in (torch.sum, torch.isfinite, lambda t: t.reshape(-1), lambda t: t.double(), torch.zeros_like):
            torch.testing.assert_close(read(ours) + 0, read(plain) + 0)
        assert torch.equal(torch.empty_like(plain).copy_(ours), plain) and ours.tolist() == plain.tolist()

    @invariant()
    def every_view_shows_the_base(self):
        for ours, plain in self.pairs:
            assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype) and torch.equal(ours.dequantize(), plain)
