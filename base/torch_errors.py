"""Errors of ours that are also PyTorch's, so that code which catches either kind still does."""

import torch

from torchloom.base.errors import DeviceError


class DeviceMemoryError(DeviceError, torch.OutOfMemoryError):
    """A GPU's memory has run out. Callers often catch that, and try again with a smaller batch."""
