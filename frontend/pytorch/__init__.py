"""Reads PyTorch models: `capture` traces one, and `importer` turns the trace into IR."""
