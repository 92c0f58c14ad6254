"""The plug-ins for transformers: the quantizer, and the calls for Trainer."""
