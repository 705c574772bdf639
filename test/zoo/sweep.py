"""Compiles ordinary networks, compares each with eager PyTorch and prints a Markdown table.

    python test/zoo/sweep.py                  # all of them
    python test/zoo/sweep.py alexnet r3d_18   # a few

Nothing is downloaded: the weights are random.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import diffusers
import timm
import torch
import torchvision
from torch import nn
from torch.utils import _pytree as pytree

import torchloom

TOLERANCE = 1e-4


@dataclass
class Network:
    library: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    conditioning: tuple[torch.Tensor, ...] = ()


def from_torchvision(name, *shape, **options):
    build = partial(torchvision.models.get_model, name, **options)
    return {name: Network("torchvision", build, (1, 3, *shape))}


def from_timm(name, *shape, **options):
    return {name: Network("timm", partial(timm.create_model, name, **options), (1, 3, *shape))}


def from_diffusers(name, shape, *conditioning, **config):
    build = partial(getattr(diffusers, name), **config)
    return {name: Network("diffusers", build, shape, conditioning)}


TIMESTEPS = torch.tensor([10, 700])
PROMPTS = torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0))
TWO_LEVELS = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}

NETWORKS = {
    **from_torchvision("alexnet", 96, 96),
    **from_torchvision("squeezenet1_1", 96, 96),
    **from_torchvision("mobilenet_v2", 96, 96),
    **from_torchvision("shufflenet_v2_x0_5", 96, 96),
    **from_torchvision("efficientnet_b0", 96, 96),
    **from_torchvision("densenet121", 64, 64),
    **from_torchvision("regnet_y_400mf", 96, 96),
    **from_torchvision("googlenet", 96, 96, init_weights=False, transform_input=True),
    **from_torchvision("convnext_tiny", 64, 64),
    **from_torchvision("vit_b_32", 96, 96, image_size=96),
    **from_torchvision("swin_t", 96, 96),
    **from_torchvision("fcn_resnet50", 64, 64, weights_backbone=None, aux_loss=True),
    **from_torchvision("deeplabv3_mobilenet_v3_large", 96, 96, weights_backbone=None),
    **from_torchvision("r3d_18", 8, 48, 48),
    **from_torchvision("r2plus1d_18", 8, 48, 48),
    **from_torchvision("swin3d_t", 8, 64, 64),
    **from_timm("deit_tiny_distilled_patch16_224", 96, 96, img_size=96),
    **from_timm("beit_base_patch16_224", 64, 64, img_size=64, head_init_scale=1),
    **from_timm("mobilevit_xxs", 96, 96),
    **from_timm("poolformer_s12", 96, 96),
    **from_timm("mixer_s32_224", 96, 96, img_size=96),
    **from_timm("nf_resnet26", 64, 64),
    **from_timm("ghostnet_050", 96, 96),
    **from_timm("levit_128s", 112, 112, img_size=112),
    **from_timm("resnetblur18", 96, 96),
    **from_timm("efficientvit_b0", 96, 96),
    **from_timm("eca_halonext26ts", 256, 256),
    **from_timm("xcit_nano_12_p16_224", 64, 64),
    **from_diffusers(
        "UNet2DModel",
        (2, 3, 16, 16),
        TIMESTEPS,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        **TWO_LEVELS,
    ),
    **from_diffusers(
        "UNet2DConditionModel",
        (2, 4, 16, 16),
        TIMESTEPS,
        PROMPTS,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        **TWO_LEVELS,
    ),
    **from_diffusers(
        "AutoencoderKL",
        (1, 3, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **TWO_LEVELS,
    ),
    **from_diffusers(
        "DiTTransformer2DModel",
        (2, 4, 16, 16),
        TIMESTEPS,
        torch.tensor([3, 900]),
        sample_size=16,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
    ),
}


def enliven(model, inputs):
    """Gives every layer a say in the result, as training would.

    Fresh networks hide whole branches behind scales of zero, and their signal fades with depth
    until only the last bias is left.
    """
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            is_scale = parameter.squeeze().dim() <= 1 and parameter.max() != 0
            parameter.uniform_(*(0.5, 1.5) if is_scale else (-0.2, 0.2))

    def calibrate(norm, args):
        # One variance for the layer: a channel has too few values here to estimate its own.
        norm.running_var.uniform_(0.5, 1.5).mul_(args[0].square().mean())
        norm.running_mean.normal_(0, 0.1).mul_(norm.running_var.sqrt())

    norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    model(*inputs)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def largest_error(network):
    """The largest difference from eager, as a fraction of that output's largest value."""
    torch.manual_seed(0)
    model = network.build().eval()
    example, inputs = ((torch.randn(network.shape), *network.conditioning) for _ in range(2))
    enliven(model, example)
    found, expected = torchloom.compile(model, example)(*inputs), model(*inputs)
    assert pytree.tree_structure(found) == pytree.tree_structure(expected), "the nesting differs"
    assert type(found) is type(expected), f"the output is a {type(found).__name__}"
    errors = []
    for ours, eager, other in zip(*map(pytree.tree_leaves, (found, expected, model(*example)))):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), "an output's type differs"
        scale = eager.abs().max()
        assert (other - eager).abs().max() > 100 * TOLERANCE * scale, "the input barely matters"
        errors.append((ours - eager).abs().max() / scale)
    return torch.stack(errors).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NETWORKS)}")
    names = parser.parse_args().names or list(NETWORKS)
    if unknown := [name for name in names if name not in NETWORKS]:
        parser.error(f"unknown networks {unknown}; --help lists them")
    print("| Network | Library | Input | Largest relative error |\n|---|---|---|---|")
    failures = 0
    for name in names:
        network = NETWORKS[name]
        try:
            error = largest_error(network)
            assert error <= TOLERANCE, f"{error:.0e}"
            outcome = f"{error:.0e}"
        except (AssertionError, torchloom.TorchloomError) as fault:
            failures += 1
            outcome = f"FAILS: {' '.join(str(fault).split()) or repr(fault)}"
        shape = "x".join(map(str, network.shape))
        print(f"| `{name}` | {network.library} | {shape} | {outcome} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
