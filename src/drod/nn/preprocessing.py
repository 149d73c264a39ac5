"""From stored uint8 images to a network's input, a whole batch at a time."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# ImageNet's figures, for every dataset. The stem's BatchNorm absorbs the difference, nobody has to read
# a client's images to work them out, and pretrained weights expect these.
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

_RESIDENT_SHARE = 0.25


def resident(images: NDArray[np.uint8], device: torch.device) -> Tensor:
    """Images as a tensor, without a copy on the CPU. They move to a GPU if they leave it room to train."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # and is never written
        tensor = torch.from_numpy(images)
    if device.type == "cuda" and tensor.nbytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
        return tensor.to(device)
    return tensor


def normalise(images: Tensor) -> Tensor:
    """uint8 [N, H, W, 3] to float32 [N, 3, H, W]."""
    normalised = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    for channel, mean, std in zip(normalised.unbind(1), MEAN, STD, strict=True):
        channel.sub_(255 * mean).div_(255 * std)
    return normalised


def crop_and_flip(images: Tensor, padding: int, offsets: Tensor, flips: Tensor) -> Tensor:
    """Pad uint8 `images` [N, S, S, 3] with black, crop at `offsets` [N, 2], and mirror `flips` [N]."""
    count, size = images.shape[:2]
    padded_size = size + 2 * padding
    span = torch.arange(size, device=images.device)
    rows = offsets[:, :1] + span + padded_size * torch.arange(count, device=images.device)[:, None]
    columns = offsets[:, 1:] + torch.where(flips[:, None], size - 1 - span, span)
    pixels = (padded_size * rows)[:, :, None] + columns[:, None, :]
    padded = F.pad(images, (0, 0, padding, padding, padding, padding))
    return padded.reshape(-1, 3).index_select(0, pixels.flatten()).view(count, size, size, 3)


def zoom_and_flip(images: Tensor, shares: Tensor, places: Tensor, flips: Tensor) -> Tensor:
    """Enlarge a part of each of the float `images` [N, 3, S, S] to the whole size, and mirror `flips` [N].

    `shares` [N, 2] are the part's width and height as shares of the image's. `places` [N, 2] run from −1, for
    a part at the left or the top, to 1.
    """
    side = images.shape[2]
    centres = torch.arange(1 - side, side, 2, device=images.device) / side
    scales = shares.clone()
    scales[:, 0] *= 1 - 2 * flips
    columns, rows = (scales[:, :, None] * centres + (places * (1 - shares))[:, :, None]).unbind(1)
    # `affine_grid` gives the same, and takes longer than the sampling.
    grid = torch.stack(torch.broadcast_tensors(columns[:, None, :], rows[:, :, None]), dim=1).permute(
        0, 2, 3, 1
    )
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
