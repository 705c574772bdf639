"""Runs compiled programs. Only the interpreter imports xDSL, and nothing here imports torch."""
