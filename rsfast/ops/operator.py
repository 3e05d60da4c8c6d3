"""Registers kernels with torch's dispatcher and with autograd."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rsfast.ops import backend, kernels
from rsfast.ops.replay import Replayed

Tensors = tuple[Tensor, ...]

_library = torch.library.Library("rsfast", "DEF")


class Operator:
    """torch.ops.rsfast.<name>: allocates the outputs, then has a launcher fill them.

    The launcher is the function of the same name in `package`'s `native` or `triton` module. It
    takes the operator's arguments followed by its outputs.
    """

    def __init__(
        self,
        package: str,
        schema: str,
        allocate: Callable[..., Tensors],
        gpu_kernels: kernels.GpuKernels = "triton",
    ) -> None:
        self.name = schema.partition("(")[0]
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.rsfast, self.name).default
        has_triton = gpu_kernels == "triton"

        @cache
        def launcher(triton: bool, on_gpu: bool) -> Callable[..., None]:
            module = import_module(f"{package}.{'triton' if triton else 'native'}")
            function = getattr(module, self.name)
            return Replayed(function) if triton and on_gpu and kernels.has_extension() else function

        def returned(outputs: Tensors) -> Any:
            return outputs if len(outputs) > 1 else next(iter(outputs), None)

        def fake(*arguments: Any) -> Any:
            return returned(allocate(*arguments))

        def run(*arguments: Any) -> Any:
            x = arguments[0]
            if (on_gpu := x.is_cuda) and x.get_device() != torch._C._cuda_getDevice():
                with torch.cuda.device_of(x):
                    return run(*arguments)
            outputs = allocate(*arguments)
            launcher(has_triton and kernels.runs_triton(x), on_gpu)(*arguments, *outputs)
            return returned(outputs)

        self.run = run
        for device in ("CPU", "CUDA"):
            _library.impl(self.name, run, device)
        torch.library.register_fake(self.overload, fake, lib=_library)

    def __call__(self, *arguments: Any) -> Any:
        """Run without recording a gradient."""
        if _needs_no_dispatcher(arguments):
            return self.run(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)


def _needs_no_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether it would only pass the arguments on, which takes longer than a launch."""
    return (
        not (torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack())
        and (arguments[0].is_cuda or arguments[0].is_cpu)
        and kernels.has_extension()
        and kernels.extension().are_ordinary(arguments)
    )


def differentiable(
    operator: Operator,
    gradients: Callable[..., Sequence[Tensor | None]],
    reference: Callable[..., Tensor],
    *,
    saves_result: bool = False,
    addend: int | None = None,
) -> Callable[..., Any]:
    """Give an operator a gradient, and return the quickest way to call it.

    The operator takes tensors, then options. Its first output is the result, and any others are for
    the backward pass: `gradients(needed, d_result, *tensors, *outputs, *options)`, where the
    outputs include the result only with `saves_result`. `reference` takes the operator's arguments
    and returns the result; it serves double backward. The tensor at index `addend` is only added to
    the result, so it is not saved.

    Outside torch.compile, a call may pass `run`, which then computes the outputs in the operator's
    place.
    """
    overload = operator.overload
    count = sum("Tensor" in str(argument.type) for argument in overload._schema.arguments)
    no_gradients = (None,) * (len(overload._schema.arguments) + 1)

    def forward(ctx: Any, *arguments: Any) -> Any:
        returned = arguments[-1](*arguments[:-1])
        outputs = returned if type(returned) is tuple else (returned,)
        ctx.options, inputs = arguments[count:-1], list(arguments[:count])
        if addend is not None:
            inputs[addend] = None
        ctx.save_for_backward(*inputs, *outputs[0 if saves_result else 1 :])
        if len(outputs) > 1:
            ctx.mark_non_differentiable(*outputs[1:])
            ctx.set_materialize_grads(False)
        return returned

    def backward(ctx: Any, d_result: Any, *_: Any) -> tuple[Tensor | None, ...]:
        if d_result is None:
            return no_gradients
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():
            found = _through_reference(reference, saved[:count], ctx.options, needed, d_result)
        else:
            found = gradients(needed, d_result, *saved, *ctx.options)
        every = [*found, *no_gradients[len(found) :]]
        if addend is not None and needed[addend]:
            every[addend] = d_result
        return tuple(every)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"rsfast_{operator.name}", (torch.autograd.Function,), methods)
    _library.impl(
        operator.name, lambda *arguments: function.apply(*arguments, operator), "Autograd"
    )
    # Function.apply wraps this for torch.func transforms, which never reach a kernel.
    apply = super(torch.autograd.Function, function).apply

    def call(*arguments: Any, run: Callable[..., Any] = operator) -> Any:
        if torch.compiler.is_compiling():
            return overload(*arguments)
        return apply(*arguments, run) if torch.is_grad_enabled() else run(*arguments)

    return call


def _through_reference(
    reference: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    options: Sequence[Any],
    needed: Sequence[bool],
    d_result: Tensor,
) -> Sequence[Tensor | None]:
    backend.fall_back("there is no kernel for double backward.")
    # Aliases, so that no gradient flows between inputs that were computed from one another. A view
    # would change the stride of a batch of 1, which torch's batch norm then misreads on a CPU.
    inputs: list[Any] = [t if t is None else t.float()[...] for t in tensors]
    needed = [need and t is not None for t, need in zip(inputs, needed, strict=False)]
    wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
    if not wanted:
        return []
    with torch.autocast(d_result.device.type, enabled=False):
        result = reference(*inputs, *options)
    found = iter(torch.autograd.grad(result, wanted, d_result.float(), create_graph=True))
    return [next(found) if need else None for need in needed]


def split_gradients(flat: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Cut a kernel's one float32 vector of gradients into the parameters' shapes."""
    dtype = parameters[0].dtype
    if dtype is not torch.float32 and all(p.dtype is dtype for p in parameters):
        flat = flat.to(dtype)  # one cast, where autograd would make one for each
    pieces = flat.split_with_sizes([p.numel() for p in parameters])
    return [g if p.dim() == 1 else g.view(p.shape) for g, p in zip(pieces, parameters, strict=True)]
