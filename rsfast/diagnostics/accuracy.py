"""The kernels' error against the float64 reference."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rsfast.diagnostics import cases
from rsfast.inference import for_inference
from rsfast.models import DetectionModel, create_model
from rsfast.ops import use_backend
from rsfast.ops.devices import DTYPES, seeded

FLOAT32_LIMIT = 1e-4
# Odd sizes, so that every kernel's edges are used.
CASES = [
    cases.ema_case((2, 192, 13, 21)),
    cases.mhsa_case((2, 128, 13, 21)),
    cases.pfem_case((2, 40, 13, 21)),
    cases.sam_case((2, 160, 9, 11)),
    cases.focal_ciou_case(1001),
    cases.box_loss_case("siou", 1001),
    cases.box_loss_case("wiou-v3", 1001),
    cases.block_case((4, 40, 23, 29), 36, 3),
    cases.block_case((4, 19, 45, 57), 36, 3, 2),
    cases.detection_loss_case(3, 11, 160),
    cases.multibox_loss_case(2, 11, focal=True),
    cases.multibox_loss_case(2, 11, focal=False),
    cases.mosaic_case(2, 3, 75),
]


def randomise(module: nn.Module) -> nn.Module:
    """Defaults such as a zero bias or a unit variance would hide whole branches."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if name.endswith("running_var") or tensor.dim() == 0:  # a scalar is WIoU's mean
                tensor.uniform_(0.5, 2)
            else:
                tensor.normal_(0, tensor[0].numel() ** -0.5)
    return module


@torch.no_grad()
def calibrated(model: DetectionModel) -> DetectionModel:
    """In eval mode, with every parameter random, and statistics that keep its maps near 1."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("proj.weight"):
            parameter.add_(0.1 * torch.randn_like(parameter))
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.mul_(0.5 * torch.randn_like(norm.weight).sign())  # more would magnify rounding
    noise = torch.rand(3, model.architecture.in_channels, *[model.LEAST_SIDE + 96] * 2)
    brightness = torch.tensor([-0.5, 0, 1])[:, None, None, None]
    model.train()(noise * (1.25 - brightness / 2) + brightness)
    return model.eval().requires_grad_(False)


def without_tf32() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def results(module: nn.Module, inputs: Sequence[Tensor], backend: str) -> dict[str, Tensor]:
    """A copy's output, its gradients for a fixed upstream one, and its buffers afterwards."""
    module = copy.deepcopy(module)
    inputs = [t.detach().requires_grad_() for t in inputs]
    leaves = {f"input {i}": t for i, t in enumerate(inputs)} | dict(module.named_parameters())
    leaves = {f"gradient of {name}": t for name, t in leaves.items() if t.requires_grad}
    with use_backend(backend), without_tf32():
        output = module(*inputs)
        # Multiples of 1/32 are the same in every dtype.
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        upstream = torch.empty_like(output).copy_((noise * 32).round() / 32)
        found = {}
        if output.requires_grad:
            gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
            found = dict(zip(leaves, gradients, strict=True))
    return {"output": output.detach(), **found, **dict(module.named_buffers())}


def relative_error(found: Tensor, exact: Tensor) -> float:
    """In the Euclidean norm. The absolute error stands in where the exact values are all but 0."""
    error, size = (found.double() - exact).norm().item(), exact.double().norm().item()
    return error / size if size > 1e-9 else error


@dataclass(frozen=True)
class Error:
    tensor: str
    fused: float
    eager: float  # the reference's own error in the same dtype
    limit: float

    @property
    def share_of_limit(self) -> float:
        return math.inf if math.isnan(self.fused) else self.fused / self.limit


def errors(module: nn.Module, inputs: Sequence[Tensor]) -> list[Error]:
    """Each result's error. The limit is 1e-4 in float32, and twice eager PyTorch's in 16 bits."""
    exact = results(copy.deepcopy(module).double(), [t.double() for t in inputs], "reference")
    if inputs[0].is_cuda:  # a first call records the launches, and all later ones replay them
        results(module, inputs, "fused")
    fused, eager = (results(module, inputs, backend) for backend in ("fused", "reference"))
    found = []
    for name, truth in exact.items():
        if (fused[name].shape, fused[name].dtype) != (eager[name].shape, eager[name].dtype):
            raise TypeError(f"The {name} has another shape or dtype than eager PyTorch's.")
        own = relative_error(eager[name], truth)
        dtype, limit = fused[name].dtype, FLOAT32_LIMIT
        if dtype in (torch.bfloat16, torch.float16):
            # On a few values eager may be exact by luck, while one rounding can cost half an eps.
            limit = max(2 * own, torch.finfo(dtype).eps / 2)
        found.append(Error(name, relative_error(fused[name], truth), own, limit))
    return found


@dataclass(frozen=True)
class Check:
    op: str
    dtype: str
    worst: Error  # over the results and both memory formats

    @property
    def passed(self) -> bool:
        return self.worst.share_of_limit <= 1


def folding_errors(model: DetectionModel, images: Tensor, dtype: torch.dtype) -> list[Error]:
    """Of `for_inference`'s boxes and scores, with the limits of `errors`."""
    folded, is_narrow = for_inference(model, dtype), dtype is not torch.float32
    with torch.no_grad(), without_tf32():
        with use_backend("fused"):
            *_, fused = (folded(images) for _ in range(3))  # on a GPU, the last is a graph's
        with use_backend("reference"):
            exact = copy.deepcopy(model).double()(images.double())
            with torch.autocast(images.device.type, dtype, is_narrow):
                eager = model(images)
    found = []
    for name, rows in (("boxes", slice(4)), ("scores", slice(4, None))):
        ours, own = (relative_error(y[:, rows], exact[:, rows]) for y in (fused, eager))
        found.append(Error(name, ours, own, 2 * own if is_narrow else FLOAT32_LIMIT))
    return found


def check_ops(device: torch.device) -> Iterator[Check]:
    for case in CASES:
        for name, dtype in DTYPES.items():
            with seeded(0):
                module = randomise(case.module()).to(device, dtype)
                inputs = [t.to(device, dtype) for t in case.inputs()]
            found = [
                error
                for layout in cases.FORMATS
                for error in errors(module, [cases.laid_out(t, layout) for t in inputs])
            ]
            yield Check(
                case.name.rstrip(","), name, max(found, key=lambda error: error.share_of_limit)
            )
    with seeded(0):
        model = calibrated(create_model("rs-featfusenet")).place(device)
        images = torch.rand(1, 3, 101, 115).to(device)
    for name, dtype in DTYPES.items():
        found = folding_errors(model, images, dtype)
        yield Check("for_inference", name, max(found, key=lambda error: error.share_of_limit))
