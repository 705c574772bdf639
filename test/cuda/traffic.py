"""What the warps of a GPU would ask of memory, counted on the interpreter."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from torchloom.dialects.builtin_types import lanes_of
from torchloom.dialects.loom import BLOCK
from torchloom.interpreter.core import executes

WARP, SECTOR, LINE = 32, 32, 128
ACCESSES = ("memref.load", "vector.load", "memref.store", "vector.store")


@dataclass
class Traffic:
    blocks: list = field(default_factory=list)  # of each launch
    requests: int = 0  # one for each warp that runs a load or a store
    lines: int = 0  # that each request touches
    sectors: int = 0
    bytes: int = 0  # that each request needs
    conflicts: int = 1  # the most words of one bank of shared memory in a request

    @property
    def efficiency(self):
        return self.bytes / (self.sectors * SECTOR)

    def count(self, frame, op, buffer, index):
        threads = op
        while (blocks := threads.parent_op()) is not None and BLOCK not in blocks.attributes:
            threads = blocks
        if blocks is None or threads is op:
            return
        block, thread = (frame[x.regions[0].block.args[0]] for x in (blocks, threads))
        warps = (block * 1024 + thread) // WARP << 40
        places = np.unique(warps + index * buffer.data.itemsize)
        if blocks.is_ancestor(op.operands[-2].owner):
            words = np.unique(places // 4)
            banks = np.unique(words >> 38 << 5 | words % 32, return_counts=True)[1]
            self.conflicts = max(self.conflicts, banks.max())
            return
        size = lanes_of((op.results or op.operands)[0].type) * buffer.data.itemsize
        self.requests += len(np.unique(warps))
        self.bytes += len(places) * size
        ends = np.concatenate([places, places + size - 1])
        self.sectors += len(np.unique(ends // SECTOR))
        self.lines += len(np.unique(ends // LINE))


def traffic_of(program, *inputs):
    """The results of a program for the device `grid`, and its traffic."""
    traffic, usual = Traffic(), dict(executes)

    def access(frame, op, *operands):
        traffic.count(frame, op, *operands[-2:])
        return usual[op.name](frame, op, *operands)

    def loop(frame, op, *bounds):
        if BLOCK in op.attributes:
            traffic.blocks.append(bounds[1].item())
        return usual[op.name](frame, op, *bounds)

    with mock.patch.dict(executes, {**dict.fromkeys(ACCESSES, access), "scf.parallel": loop}):
        return program(*inputs), traffic
