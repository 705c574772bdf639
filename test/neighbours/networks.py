"""Networks for the other tools: those that the benchmarks have, and further kinds."""

import torch
from torch import nn
from workloads import MODELS, DiffusionBlock, model, torchvision_model


def from_timm(name, size, **options):
    import timm

    return model(timm.create_model(name, **options), (1, 3, size, size))


def small_cnn():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), nn.Softmax(1)]
    return model(nn.Sequential(*layers, *head), (2, 3, 12, 14))


NETWORKS = {
    "cnn": small_cnn,
    "diffusion_block": lambda: model(
        DiffusionBlock(32, 8, 32, nn.Upsample(scale_factor=2)), (2, 32, 4, 4), (2, 8)
    ),
    "vit": lambda: from_timm(
        "vit_tiny_patch16_224", 32, img_size=32, depth=1, embed_dim=24, num_classes=5
    ),
    **MODELS,
    "vit_tiny": lambda: from_timm("vit_tiny_patch16_224", 224),
    "convnext_atto": lambda: from_timm("convnext_atto", 64),
    "efficientnet": lambda: from_timm("tf_efficientnet_lite0", 64),
    "shufflenet": lambda: model(torchvision_model("shufflenet_v2_x0_5"), (1, 3, 64, 64)),
}


def network(name):
    """With statistics that make its batch norms do something."""
    torch.manual_seed(0)
    module, inputs = NETWORKS[name]()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 1.5)
    return module, inputs
