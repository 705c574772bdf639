"""Plans for `loom.spread`."""

from torchloom.dialects.formulas import ceil_divided, greatest, multiplied
from torchloom.dialects.loom import SpreadOp
from torchloom.dialects.plans import Plan, Spread
from torchloom.lowering.loops.kernel import Kernel
from torchloom.lowering.loops.spread import MOST_CHANNELS, spread_tiler
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.symbolic import surely

_FEW_CHANNELS = 4


def plan_spread(kernel: Kernel, op: SpreadOp, costs: Costs) -> list[Plan]:
    channels = kernel.anchor_box[1].size
    if surely(channels <= _FEW_CHANNELS):
        return [_plan(kernel, op, costs, _FEW_CHANNELS, True)]
    many = _plan(kernel, op, costs, MOST_CHANNELS, True)
    if surely(channels > _FEW_CHANNELS):
        return [many]
    return [_plan(kernel, op, costs, _FEW_CHANNELS, f"size1 <= {_FEW_CHANNELS}"), many]


def _plan(kernel: Kernel, op: SpreadOp, costs: Costs, most: int, when: bool | str) -> Spread:
    tiler = spread_tiler(kernel, op)
    tiler.choose_exactly(0, 1)
    channels = tiler.choose_exactly(1, most)
    row = channels * multiplied(map(tiler.size, range(3, len(tiler.spans))))
    fewest_rows = ceil_divided(tiler.size(2), costs.most_bands(most))
    rows = tiler.choose(2, greatest(costs.band_elements // greatest(row, 1), fewest_rows))
    work = rows * row + channels * tiler.formula(tiler.sizes["points"])
    return Spread(
        when=when,
        tile=tiler.tile,
        tiles_per_task=greatest(costs.tile_elements // greatest(work, 1), 1).written,
        lanes=costs.lanes,
    )
