"""Traces a model with `torch.export`, and records what the trace assumes."""
