"""Quantization-aware training fuses each observer with a fake quantizer, in an op that writes.

Once its observer is disabled, the op only writes back the scale and zero point that it has.
"""

import copy
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchloom.base.errors import CompileError, errors_at
from torchloom.base.torch_internals import schema_of
from torchloom.frontend.pytorch.capture.findings import Findings
from torchloom.frontend.pytorch.terms import source_line

aten = torch.ops.aten
_FUSED = aten.fused_moving_avg_obs_fake_quant.default
_STATE = ("observer_on", "fake_quant_on", "running_min", "running_max", "scale", "zero_point")
_ADVICE = "call model.apply(torch.ao.quantization.disable_observer) first"


def without_idle_observers(program: ExportedProgram) -> ExportedProgram:
    """`program`, or else a copy in which plain fake quantizers stand for the fused ops."""
    if not program.graph.find_nodes(op="call_function", target=_FUSED):
        return program
    tensors = {**program.state_dict, **program.constants}
    program = Findings.of(program).attach_to(
        copy.deepcopy(program, {id(x): x for x in tensors.values()})
    )
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    state = {node: tensors[spec.target] for node, spec in specs if spec.target in tensors}
    for node in program.graph.find_nodes(op="call_function", target=_FUSED):
        with errors_at(*source_line(node) or ()):
            _replace(node, state)
    program.graph_module.recompile()
    return program


def _replace(node: fx.Node, state: dict[fx.Node, Any]) -> None:
    parameters = schema_of(_FUSED).arguments
    given: dict[str, Any] = {p.name: node.kwargs.get(p.name, p.default_value) for p in parameters}
    given.update(zip(list(given), node.args))
    if not all(given[name] in state for name in _STATE):
        return
    own = {name: state[given[name]].detach().clone() for name in _STATE}
    if own["observer_on"].any():
        raise CompileError(f"an observer is enabled, so each call changes a scale; {_ADVICE}")
    x, axis, is_per_row = given["self"], given["ch_axis"], given["per_row_fake_quant"]
    if not own["fake_quant_on"].any():
        node.target, node.args, node.kwargs = aten.clone.default, (x,), {}
        return
    # The op derives the scale anew from the observed range, even if that has not changed.
    sizes = [1] * x.meta["val"].ndim
    if is_per_row:
        sizes[axis] = int(x.meta["val"].shape[axis])
    _FUSED(*(given | own | {"self": own["scale"].new_zeros(sizes)}).values())
    if not all(torch.equal(own[name], state[given[name]]) for name in _STATE):
        raise CompileError(
            "a fake quantizer has not yet derived its scale; call the model once first"
        )
    node.target = (
        aten.fake_quantize_per_channel_affine.default
        if is_per_row
        else aten.fake_quantize_per_tensor_affine.tensor_qparams
    )
    limits = given["quant_min"], given["quant_max"]
    node.args, node.kwargs = (
        (x, given["scale"], given["zero_point"], *[axis] * is_per_row, *limits),
        {},
    )
