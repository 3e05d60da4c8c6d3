"""Batches of small matrix products, without gradients. On AMD's CPUs, PyTorch's are slow."""

from torch import Tensor, float32

from rsfast.ops.backend import use_kernel
from rsfast.ops.operator import Operator


def multiply(
    a: Tensor, b: Tensor, into: Tensor | None = None, keep: float = 0.0, gain: float = 1.0
) -> Tensor:
    """(N, I, J) and (N, J, K) -> gain x a b + keep x `into`, which must not overlap them."""
    out = a.new_empty(*a.shape[:2], b.shape[2]) if into is None else into
    fits = out.shape == (*a.shape[:2], b.shape[2]) and b.shape[:2] == a.shape[::2]
    suits = fits and all(t.is_cpu and t.dtype is float32 for t in (a, b, out))
    if not (suits and out.stride(2) == 1 and use_kernel(a, "cuda")):
        return out.baddbmm_(a, b, beta=keep, alpha=gain)
    _multiply_into(a, b, keep, gain, out)
    return out


_multiply_into = Operator(
    __name__,
    "multiply_into(Tensor a, Tensor b, float keep, float gain, Tensor(a!) out) -> ()",
    lambda *_: (),
    "cuda",
)
