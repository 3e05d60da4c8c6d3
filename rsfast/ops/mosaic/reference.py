"""The mosaic, patch by patch."""

import torch
import torch.nn.functional as F
from torch import Tensor

LUMA = (0.299, 0.587, 0.114)


def mosaic(
    pool: Tensor, patches: Tensor, colours: Tensor, shape: tuple[int, int, int], padding: float
) -> Tensor:
    bands, height, width = shape
    images = patches.new_full((len(patches), *shape), padding)
    ys, xs = (torch.arange(n).to(patches) + 0.5 for n in (height, width))
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    for image, own in zip(images, patches.tolist(), strict=True):
        for slot, columns, rows, left, top, right, bottom, *m in own:
            pixels = pool[int(slot), : int(rows * columns), :bands].T.to(patches.dtype)
            source = [(m[0] * x + m[1] * y + m[2]) / columns, (m[3] * x + m[4] * y + m[5]) / rows]
            found = F.grid_sample(
                pixels.reshape(1, bands, int(rows), int(columns)),
                2 * torch.stack(source, dim=2)[None] - 1,
                padding_mode="border",
                align_corners=False,
            )
            inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
            image.copy_(found[0].where(inside, image))
    shares = patches.new_tensor(LUMA if bands == 3 else [1 / bands] * bands)
    grey = (images * shares[:, None, None]).sum(1, keepdim=True)
    brightness, saturation = colours.T[:, :, None, None, None]
    return ((grey + saturation * (images - grey)) * brightness / 255).clamp(0, 1)
