"""Compiles ImageNet preprocessing, shows its IR, and checks and times it against eager PyTorch."""

import timeit

import torch
from torchvision.transforms.functional import center_crop, resize

import torchloom

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def preprocess(image: torch.Tensor) -> torch.Tensor:
    crop = center_crop(resize(image.permute(2, 0, 1), [256]), [224])
    return (crop.float() / 255 - MEAN) / STD


def show(level: str, marker: str, count: int) -> None:
    lines = torchloom.lower(preprocess, (photo,), to=level).splitlines()
    print(f"\n{level}: {len(lines)} lines, such as")
    for line in [line.strip() for line in lines if marker in line][:count]:
        print("   ", line if len(line) <= 110 else line[:107] + "...")


photo = torch.randint(0, 256, (1080, 1920, 3), dtype=torch.uint8)
print("A 1080p uint8 photo: antialiased resize to 256, centre crop to 224, normalization.")
show("torch", "torch.aten.", 5)
show("linalg", "linalg.generic", 2)
show("loops", "math.fma", 2)
show("llvm", "@llvm.fmuladd", 2)

program = torchloom.compile(preprocess, (photo,))
torch.testing.assert_close(program(photo), preprocess(photo))
print(f"\n{program} is equal to eager.")

eager, compiled = (
    min(timeit.repeat(lambda: f(photo), number=5, repeat=20)) / 5 for f in (preprocess, program)
)
print(f"eager {eager * 1e3:.2f} ms, torchloom {compiled * 1e3:.2f} ms: {eager / compiled:.1f}x")
