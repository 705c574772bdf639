"""Exports a vision-language model's preprocessing of a 1080p photo: python export.py OUT.pt2"""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from workloads import Lambda, photo, vlm_patches

examples = photo(1080, 1920), torch.full((3,), 0.5), torch.full((3,), 0.5)
torch.export.save(torch.export.export(Lambda(vlm_patches), examples), sys.argv[1])
