"""The arithmetic of smoothing: choosing its factors, and folding them into other layers."""
