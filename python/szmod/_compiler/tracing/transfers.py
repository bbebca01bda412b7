"""Host-to-device copies that do not synchronize."""

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor` if it is on `device`. A copy to the host blocks until the data is valid."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=tensor.is_cpu)
