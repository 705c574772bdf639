"""The cost model: every size and threshold that a choice of layout, fusion or plan rests on.

None of them can change a result beyond the order of a sum. Counts of elements are for float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torchloom.base.target import CACHE_LINE_BYTES, Target
from torchloom.dialects.formulas import Formula, greatest
from torchloom.shape_lib.dtypes import DType
from torchloom.shape_lib.symbolic import Dim, product, surely

USUAL_SIZE = 48
"""What a dynamic height or width is taken to be, where a plan needs a number."""

# Other functions of the math dialect call the C library for each lane.
_INSTRUCTIONS = {
    **{f"math.{name}": 1 for name in ("absf", "absi", "copysign", "fma")},
    **{f"math.{name}": 1 for name in ("floor", "ceil", "round", "roundeven", "trunc")},
    **{f"math.{name}": 25 for name in ("exp", "expm1", "log", "log1p", "tanh", "erf")},
    **dict.fromkeys(("math.sqrt", "math.rsqrt", "arith.divf"), 8),
    "arith.remf": 100,
}


def _instructions(ops: Sequence[str]) -> int:
    return sum(_INSTRUCTIONS.get(name, 100 if name.startswith("math.") else 1) for name in ops)


@dataclass(frozen=True)
class Costs:
    """For a CPU. `GpuCosts` has what differs on a GPU."""

    target: Target

    # Vectors and tiles

    registers: ClassVar = 4
    """Vectors under way at once. That hides an addition's latency, and spreads a tap's lookup."""
    sorting_registers: ClassVar = 2
    """The same for a sort, which goes key by key through each vector that has a wanted one."""
    most_counted_keys: ClassVar = 128
    """Up to here, comparing all pairs of keys costs less than a radix sort's tables do."""
    widest_shuffled_stride: ClassVar = 4
    """Up to this stride, loads and a shuffle cost less than a gather."""

    @property
    def lanes(self) -> int:
        return self.target.lanes(4)

    @property
    def tile_elements(self) -> int:
        """A tile's buffers stay in the L2 cache, and it takes longer than waking a thread does."""
        return max(self.target.l2_bytes // 32, self.small_tile_elements)

    @property
    def small_tile_elements(self) -> int:
        """Half of the L1 cache. A row of this length is also long enough for the prefetcher."""
        return self.target.l1_bytes // 8

    @property
    def small_tiles_per_task(self) -> int:
        return self.tile_elements // self.small_tile_elements

    # Kernels without a primitive

    saves_launches: ClassVar = False
    """Whether to compute elements again wherever that saves a kernel."""
    fuses_rows: ClassVar = False
    """Whether a kernel may reduce a row and then compute that row's results, as a softmax does."""
    few_terms: ClassVar = 32
    """Vectors. Choosing among loops for each result would cost as much as so short a reduction."""
    transposed_lines: ClassVar = 64
    """Of a transposed tile, along the axis that is computed in vectors."""

    unrolls: ClassVar = True
    """Whether a kernel may compute all elements along a short axis together."""

    gathering_registers: ClassVar = 2
    looping_registers: ClassVar = 8
    """If each result runs a loop. These share the scalar work of its steps."""
    usual_steps: ClassVar = 8
    """What the length of such a loop is taken to be."""

    def elementwise_registers(self, shape: Sequence[Dim], dtype: DType) -> int:
        """More than one hides latency, and bytes need four to fill a vector. Each adds code."""
        elements = product(shape)
        may_be_a_table = len(shape) <= 2 and dtype.size > 1 and not isinstance(elements, int)
        if may_be_a_table or surely(elements < self.small_tile_elements):
            return 1
        return self.registers if dtype.size == 1 else 2

    def table_pays(self, ops: Sequence[str], count: Dim) -> bool:
        """Whether `count` lookups in a table of 256 cost less than the scalar `ops` do."""
        a_lookup = 30  # Costs are in instructions for a vector.
        return _instructions(ops) > a_lookup and not surely(count < 4096)

    # Copies into another layout

    def copy_pays_for_convolution(self, channels: Dim) -> bool:
        """Whether to transpose a whole input to channels last, and not gather it tile by tile."""
        return surely(channels >= 16)

    def copy_pays_for_filter(self, inputs: Dim, outputs: Dim) -> bool:
        """Whether to transpose a separable op's input, and not its larger result."""
        return not surely(2 * inputs > outputs)

    def copy_pays_for_lookups(self, reads: Dim, elements: Dim) -> bool:
        """Whether to copy `elements` so that `reads` gathers from them become plain loads."""
        return not surely(reads < 2 * elements)

    shortest_copied_row: ClassVar = 8
    reads_strided: ClassVar = True
    """Whether an argument such as a crop may be read in place."""

    # Separable ops

    fewest_rows: ClassVar = 4
    """Of a tile."""
    argmax_registers: ClassVar = 1
    """Each vector comes with its offsets and masks, so more would not fit in the registers."""
    windows_per_tile: ClassVar = 6
    """A tile computes the inputs at its border a second time, so it spans this many windows."""
    longest_byte_row: ClassVar = 1024
    """Results in a row of a tile, for a pass by pairs."""
    byte_tile_rows: ClassVar = 256
    most_diagonals_shrinking: ClassVar = 7
    """Beyond an output's own taps. With more, bands cost less."""
    most_diagonals_growing: ClassVar = 2
    """Fewer, because bands then come first and have fewer rows to transpose."""
    fewest_rows_for_diagonals: ClassVar = 32
    """To pay for arranging the weights."""
    fewest_vectors_for_diagonals: ClassVar = 2

    @property
    def shuffled_bytes(self) -> int:
        """AVX-512 shuffles 16-bit lanes across a whole vector. The others stay within 16 bytes."""
        return 64 if self.target.vector_bytes == 64 else 16

    def most_shrinking_by_shuffles(self, channels: int) -> int:
        """Up to this factor, the pairs of neighbouring results lie within a shuffle's window."""
        return (3 if channels >= 3 else 4) if self.target.shuffles_bytes else 0

    def band_registers(self, inputs: Dim, outputs: Dim) -> int:
        """Two share each lookup of a tap. If rows shrink, fitting the L1 cache counts more."""
        fits = surely(4 * self.lanes * inputs <= 2 * self.small_tile_elements)
        return 2 if fits or surely(outputs > inputs) else 1

    @property
    def streaming_tile_elements(self) -> int:
        """For tiles that share no work. In small ones reading and writing memory overlap."""
        return self.small_tile_elements // 4

    def sliding_pays(self, taps: int, stride: int, outputs: Dim) -> bool:
        """Whether to pick a window's taps out of a row, and not to transpose bands of rows."""
        most_taps = 16 if stride == 2 else stride + 1
        is_narrow = stride == 1 or (stride <= self.widest_shuffled_stride and taps <= most_taps)
        return is_narrow and not surely(outputs <= 4)

    def phases_pay(self, taps: int, stride: int, outputs: Dim) -> bool:
        """Whether to shuffle a row once as it is stored, and not for each tap.

        With a stride of 3 the phases fill no whole vectors.
        """
        return stride in (2, 4) and taps > stride + 1 and not surely(outputs < 16)

    def two_passes_pay(self, taps: Sequence[int], channels: Dim) -> bool:
        """Whether a convolution with weights of rank one had better be a separable op."""
        fills_vectors = surely(channels >= self.lanes)
        return math.prod(taps) >= (2 if fills_vectors else 1.5) * sum(taps)

    def splitting_pays(
        self, taps_together: Dim, taps_apart: Dim, stored: Dim, is_bounded: bool
    ) -> bool:
        """Whether a separable op had better be two kernels. A CPU's tiles give the same saving."""
        return False

    # Spreading

    @property
    def band_elements(self) -> int:
        """Of a tile's sums, which take half of the L2 cache."""
        return self.target.l2_bytes // 8

    def most_bands(self, channels: int) -> int:
        """Each band of an image looks at all points, which costs more beside fewer channels."""
        return 4 if channels <= 4 else 8

    # Convolutions

    fewest_tile_pixels: ClassVar = 96
    """Enough to pay for fetching the weights."""
    most_tile_pixels: ClassVar = 512
    fewest_tile_rows: ClassVar = 4
    """Windows overlap, so a tile of a single row would copy its input several times."""
    filters_at_once: ClassVar = 64
    """Whose sums are kept until the rest of the kernel takes them."""
    finishing_registers: ClassVar = 8
    few_tiles: ClassVar = 8
    """With fewer, threads share out the filters too, though each then copies the input."""
    task_work: ClassVar = 1 << 22
    """Multiply-adds that are worth a thread of their own."""
    fewest_pixels_of_work: ClassVar = 32
    """With fewer pixels, fetching the weights takes as long as this many would."""
    depthwise_channels: ClassVar = 32
    """Of a tile."""
    depthwise_pixels: ClassVar = 8
    """In registers."""
    longest_unrolled_row: ClassVar = 16
    fewest_split_channels: ClassVar = 16
    """For large pairs of bytes to be split. With fewer, the vectors for that are mostly empty."""

    def finishing_in_registers_pays(self, ops: Sequence[str]) -> bool:
        """Whether the scalar `ops` after a convolution had better take each sum as it is ready.

        Polynomials need the registers that the sums are in, and many vectors under way.
        """
        return _instructions(ops) < _INSTRUCTIONS["math.exp"]

    @property
    def input_elements(self) -> int:
        """Of a convolution's tile, which stays in the L2 cache beside the weights."""
        return self.target.l2_bytes // 16

    slice_bytes: ClassVar = 128 << 10
    """Of the weights that all pixels of a tile go through together."""

    def most_pixels(self, block: int, dtype: DType) -> int:
        """How many pixels' sums for a `block` of filters fit in registers, beside the weights."""
        vectors = -(-block * dtype.size // self.target.vector_bytes)
        return max(min((self.target.registers - 2) // vectors - 1, 12), 1)

    def filter_block(self, filters: Dim, dtype: DType) -> int:
        """The block whose sums take least time, of those that leave registers for six pixels."""
        lanes = self.target.lanes(dtype.size)
        blocks = [n for n in (16, 32, 48, 64) if self.most_pixels(n, dtype) >= 6]
        if not blocks or surely(filters <= 8):
            return 8
        if not isinstance(filters, int):
            return blocks[-1]

        def cost(block: int) -> float:
            pixels, (whole, rest) = self.most_pixels(block, dtype), divmod(filters, block)
            step = partial(self._step_cost, pixels)
            return (
                whole * step(block // lanes) + (step(-(-rest // lanes)) if rest else 0)
            ) / pixels

        return min(blocks, key=cost)

    def _step_cost(self, pixels: int, vectors: int) -> float:
        """For one channel, in multiply-adds. Eight must be under way to hide their latency."""
        return max(pixels * vectors, 8) + (pixels + vectors) / 3

    def channels_at_once(self, channels: Dim, row_bytes: int) -> int:
        """Of a slice, in which each channel has `row_bytes` of weights. 0 stands for all."""
        most = max(self.slice_bytes // row_bytes, 32)
        if not isinstance(channels, int):
            return most
        return 0 if channels <= most else -(-channels // -(-channels // most) // 16) * 16

    def prefetches(self, weight_bytes: Dim, row_bytes: int, steps: Dim) -> int:
        """As many as fetch the next slice during this one's `steps`, unless all is cached."""
        # In a single step, the loads themselves keep the memory busy.
        if surely(weight_bytes <= self.target.l1_bytes) or steps == 1:
            return 0
        return (
            -(-row_bytes // (CACHE_LINE_BYTES * steps)) if isinstance(steps, int) and steps else 1
        )

    # Times are in multiply-adds of single numbers, as the innermost loop does them.

    reading_an_input: ClassVar = 8
    starting_a_task: ClassVar = 10_000
    waking_threads: ClassVar = 300_000
    thread_weights: ClassVar = ((2, 1.0), (4, 0.06), (8, 0.02))
    """A plan does not know the number of threads. This is how much each number counts."""

    def input_time(self, read: int, transformed: int) -> float:
        return read * self.reading_an_input + transformed * self.transforming_a_number

    def product_time(
        self, rows: int, at_once: int, filters: int, block: int, dtype: DType
    ) -> float:
        """For one channel and one tap. Most of the wait for the weights is hidden."""
        lanes, (whole, rest) = self.target.lanes(dtype.size), divmod(filters, block)
        step = whole * self._step_cost(at_once, -(-block // lanes))
        step += self._step_cost(at_once, -(-rest // lanes)) if rest else 0
        times = -(-rows // at_once) * step * lanes, filters * self.fetching_a_weight
        return max(times) + min(times) / 4

    def time_on_threads(self, tasks: Sequence[tuple[float, int]]) -> float:
        """For tasks given as a time and a count. The time of threads that idle counts too."""
        count = sum(n for _, n in tasks)
        if not count:
            return 0
        mean, longest = sum(time * n for time, n in tasks) / count, max(time for time, _ in tasks)
        return sum(
            weight
            * threads
            * (
                max(-(-count // threads) * (mean + self.starting_a_task), longest)
                + self.waking_threads * (count > 1)
            )
            for threads, weight in self.thread_weights
        )

    def pixels_at_once(self, pixels: Dim, most: int) -> int:
        """Nearly `most`, such that the last step over `pixels` leaves the fewest registers idle."""
        if not isinstance(pixels, int) or pixels <= most:
            return pixels if isinstance(pixels, int) else most
        return min(range(most, most * 2 // 3, -1), key=lambda n: -(-pixels // n) * (n + 0.3))

    # Chains of two products

    def chain_pixels(self, filters: Formula, is_batched: bool) -> Formula:
        """Of a tile. Weights that change along a batch are attention's, and few to fetch."""
        fewest = self.fewest_tile_pixels // (2 if is_batched else 1)
        return greatest(self.input_elements // filters, fewest)

    def chain_pays(self, elements: Dim, tiles: Dim, is_batched: bool) -> bool:
        """Whether the first product's `elements` overflow the cache, and threads have enough tiles.

        Threads cannot share out a chain's filters, which matters most where weights are many.
        """
        if not isinstance(elements, int) or not isinstance(tiles, int):
            return is_batched
        enough = self.few_tiles * (1 if is_batched else 3)
        return 4 * elements > self.target.l2_bytes and tiles >= enough

    # Winograd's method

    fewest_winograd_channels: ClassVar = 16

    fetching_a_weight: ClassVar = 12
    transforming_a_number: ClassVar = 16
    patch_elements: ClassVar = 1 << 16
    fewest_patches: ClassVar = 30

    def winograd_saving(
        self,
        sides: Sequence[int],
        taps: Sequence[int],
        sizes: Sequence[int],
        channels: int,
        filters: int,
    ) -> float:
        """The multiply-adds saved for a channel and a filter, less a margin for the uncertainty."""
        patches = math.prod(-(-size // (side - n + 1)) for side, n, size in zip(sides, taps, sizes))
        transforming = self.transforming_a_number * (1 / channels + 1 / filters)
        cost = math.prod(sides) * (patches * (1 + transforming) + self.fetching_a_weight)
        return 0.85 * math.prod(taps) * (math.prod(sizes) + self.fetching_a_weight) - cost

    def most_patches(self, inputs: int, channels: int) -> int:
        """Of a tile, whose transformed input stays in the L2 cache. A patch has `inputs`."""
        return min(max(self.patch_elements // (inputs * channels), self.fewest_patches), 48)


class OnceCosts(Costs):
    """For code that runs once. It takes longer to compile than to run, so it is kept short."""

    registers: ClassVar = 1
    gathering_registers: ClassVar = 1
    unrolls: ClassVar = False

    def elementwise_registers(self, shape: Sequence[Dim], dtype: DType) -> int:
        return 1


class GpuCosts(Costs):
    """Arithmetic costs less than a launch or a trip through memory. No layout is worth a copy."""

    saves_launches: ClassVar = True
    most_recomputed: ClassVar = 8
    """How many elements of an elementwise op a kernel may compute again for one of its results."""
    unrolls: ClassVar = False
    reads_strided: ClassVar = False
    block_threads: ClassVar = 128
    wide_team: ClassVar = 256
    enough_threads: ClassVar = 2**17
    """To fill a large device."""
    most_steps: ClassVar = 32
    """Beyond this many loads in a row, a thread of a few teams costs more than another launch."""
    fewest_shared_terms: ClassVar = 32
    usual_length: ClassVar = 1024
    """What a dynamic size is taken to be, where a team or a tile runs along it."""
    vector_bytes: ClassVar = 16
    least_run_bytes: ClassVar = 64
    """What neighbouring threads should read of one row."""
    broadcast_factor: ClassVar = 16
    staged_elements: ClassVar = 1024
    fuses_rows: ClassVar = True
    results_per_thread: ClassVar = 4
    """Memory is kept busy only if each thread has several loads under way."""

    def is_costly(self, op: str) -> bool:
        return _instructions([op]) > 1

    def table_pays(self, ops: Sequence[str], count: Dim) -> bool:
        return False

    def two_passes_pay(self, taps: Sequence[int], channels: Dim) -> bool:
        return False

    def copy_pays_for_filter(self, inputs: Dim, outputs: Dim) -> bool:
        return False

    def copy_pays_for_lookups(self, reads: Dim, elements: Dim) -> bool:
        return False

    def splitting_pays(
        self, taps_together: Dim, taps_apart: Dim, stored: Dim, is_bounded: bool
    ) -> bool:
        """Unless the number of taps `is_bounded`, an output may have thousands."""
        storing_an_element, a_launch = 8, 8_000_000  # in taps
        apart = taps_apart + stored * storing_an_element + a_launch
        return not is_bounded or surely(apart < taps_together)
