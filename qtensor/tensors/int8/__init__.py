"""`Int8Weight`: the weight of a W8A8 linear layer."""
