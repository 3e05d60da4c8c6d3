"""Counts the kernels that a step would launch on a GPU, without one."""

from collections import Counter
from importlib import import_module
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

PACKAGES = ("attention", "ema", "norm_act", "pfem")
# The passes of csrc/common/detection_loss.h, and the assertion on the targets.
CUDA_LAUNCHES = {"detection_loss": 5 + 2, "detection_loss_backward": 1}
WITHOUT_KERNEL = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "_local_scalar",
    "promote_types",
)


class Launches(TorchDispatchMode):
    """One for each of torch's operators that computes, and for each result of a convolution's
    backward pass. rsfast's operators run their real Triton launchers, and those launches count.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result, name = op(*arguments, **options or {}), op.overloadpacket.__name__
        if name in ("convolution", "convolution_backward"):
            result = tree_map_only(torch.Tensor, as_cudnn_gives_it, result)
        if name in CUDA_LAUNCHES:
            self.counts[name] += CUDA_LAUNCHES[name]
        elif op.namespace == "rsfast":
            package = next(p for p in PACKAGES if name.startswith(p))
            launcher = getattr(import_module(f"rsfast.ops.{package}.triton"), name)
            with self, mock.patch.object(JITFunction, "run") as launch:
                launcher(*arguments, *(t for t in tree_leaves(result) if t is not None))
            self.counts[name] += launch.call_count
        elif name == "convolution_backward":
            self.counts[name] += sum(arguments[-1])
        elif name == "_foreach_copy_":
            self.counts[name] += foreach_launches(*arguments[:2])
        elif not (
            op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(WITHOUT_KERNEL)
        ):
            self.counts[name] += 1
        return result


def as_cudnn_gives_it(t):
    """Meta convolutions forget the memory format."""
    if not t.is_meta or t.dim() != 4:
        return t
    return torch.empty_like(t, memory_format=torch.channels_last)


def foreach_launches(destinations, sources):
    """A launch takes 64 pairs, if each has one layout."""
    pairs = zip(destinations, sources, strict=True)
    alike = all(a.squeeze().stride() == b.squeeze().stride() for a, b in pairs)
    return -(-len(sources) // 64) if alike else len(sources)
