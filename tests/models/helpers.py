import torch


def random_targets(count, batch, classes, extent, sides=(2, 90)):
    size = sides[0] + torch.rand(count, 2) ** 2 * (sides[1] - sides[0])
    corner = torch.rand(count, 2) * (torch.tensor(extent) - size)
    indices = [torch.randint(n, (count, 1)) for n in (batch, classes)]
    return torch.cat([*indices, corner, corner + size], dim=1)
