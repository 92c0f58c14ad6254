"""`Int8Weight`: the weight of a W8A8 linear layer."""

from . import aten_ops, expert_ops, linear, writes  # they register handlers
