"""What a graph from AOTAutograd is for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    has_fixed_weights: bool = False  # They are likely to keep their values.
    is_training: bool = False  # It is a forward graph with gradients, or a backward one.
    is_backward: bool = False
    saved: int = 0  # how many of its last outputs only the backward graph reads
