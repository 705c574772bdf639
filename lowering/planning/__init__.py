"""Decides how each kernel is computed, and writes that as a plan. It emits no code."""
