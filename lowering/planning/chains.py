"""Plans for two products and the kernels between them, so that they run as one chain."""

from collections.abc import Sequence
from dataclasses import replace

from torchloom.dialects.formulas import least
from torchloom.dialects.plans import Direct, Plan, Pointwise
from torchloom.lowering.loops.chain import Link, chain_axes
from torchloom.lowering.planning.convolution import ProductPlanner
from torchloom.lowering.planning.costs import Costs
from torchloom.shape_lib.symbolic import ceil_div, product


def plan_chain(links: Sequence[Link], costs: Costs) -> list[Link] | None:
    """The links with the plans for a chain, if that pays. Raises if they cannot form one."""
    first, *between, last = links
    if any([type(plan) for plan in link.plans] != [Direct] for link in (first, last)):
        return None
    start, end = (ProductPlanner(link.kernel, costs) for link in (first, last))
    is_batched, tiler = bool(start.changing), start.tiler
    # Where either product's weights change, a tile has a size of 1.
    changing = {last.kernel.crop[dim].follower for dim in end.changing}
    single = [dim for dim, axis in chain_axes(links)[-1].items() if axis in changing]
    pixels = costs.chain_pixels(tiler.size(start.split) * start.block, is_batched)
    tile = start.tile_of(least(pixels, start.most_tile_pixels), single)
    count = product(ceil_div(tiler.spans[dim].size, size.value) for dim, size in tile.items())
    if not costs.chain_pays(product(first.kernel.shape), count, is_batched):
        return None
    end.tile_of(1)  # It takes all filters, and the chain's tiles of pixels.
    rows = product(size.value for size in tile.values())
    return [
        first._replace(plans=(replace(start.plan_for(rows), starts_chain=True),)),
        *(x._replace(plans=tuple(_in_cache(plan, costs) for plan in x.plans)) for x in between),
        last._replace(plans=(end.plan_for(rows),)),
    ]


def _in_cache(plan: Plan, costs: Costs) -> Plan:
    """Such a kernel waits for its arithmetic and not for memory, so it needs several vectors."""
    return replace(plan, registers=costs.registers) if isinstance(plan, Pointwise) else plan
