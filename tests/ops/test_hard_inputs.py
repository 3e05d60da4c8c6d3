"""Inputs that every feature-map op must take as eager PyTorch does."""

import copy
import threading
import warnings

import pytest
import torch

import rsfast
from rsfast.diagnostics.accuracy import errors, randomise, relative_error, results
from rsfast.diagnostics.cases import FORMATS
from rsfast.nn import EMA, MHSA, PFEM, ConvBNAct
from tests.ops.helpers import (
    CHANNELS,
    Attention,
    assert_accurate,
    assert_same_results,
    build,
    every_block,
    every_dtype,
    every_layout,
    every_module,
    inputs_for,
    random_map,
)

SHAPE = (1, CHANNELS, 5, 7)
VIEWS = {
    "channel slice": lambda d: random_map((2, 30, 5, 7), d)[:, 7:19],
    "NCHW channel slice": lambda d: random_map((2, 30, 5, 7), d, layout="NCHW")[:, 7:19],
    "transpose": lambda d: random_map(SHAPE, d, layout="NCHW").transpose(2, 3),
    "crop": lambda d: random_map((1, CHANNELS, 9, 9), d)[:, :, 1:6, 2:],
    "steps": lambda d: random_map((1, 2 * CHANNELS, 9, 9), d, layout="NCHW")[:, ::2, :, ::2],
    "expanded batch": lambda d: random_map(SHAPE, d).expand(2, -1, -1, -1),
}


@every_block
@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs(device, name, view):
    assert_accurate(build(name, device), VIEWS[view](device))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("factor", [4, 12])
def test_strided_inputs_to_interleaved_groups(native_device, view, factor):
    assert_accurate(
        randomise(EMA(CHANNELS, factor=factor)).to(native_device), VIEWS[view](native_device)
    )


@every_block
@pytest.mark.parametrize("upstream", ["sum", "per channel", "other format", "slice"])
def test_strided_gradients(device, name, upstream):
    module, x = build(name, device).double(), random_map(SHAPE, device).requires_grad_()
    dy = {
        "sum": torch.ones((), device=device).expand(SHAPE),
        "per channel": torch.randn(CHANNELS, 1, 1, device=device).expand(SHAPE),
        "other format": random_map(SHAPE, device, layout="NCHW"),
        "slice": random_map((1, 30, 5, 7), device)[:, 3:15],
    }[upstream]
    with rsfast.use_backend("reference"):
        (expected,) = torch.autograd.grad(module(x.double()), x, dy.double())
    (found,) = torch.autograd.grad(module.float()(x), x, dy)
    assert relative_error(found, expected) < 1e-4


@every_block
@every_layout
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_the_memory_format_is_kept(any_device, name, layout, backend):
    with rsfast.use_backend(backend):
        y = build(name, any_device)(random_map((2, CHANNELS, 5, 7), any_device, layout=layout))
    assert y.is_contiguous(memory_format=FORMATS[layout])


@every_block
def test_a_batch_of_one_has_the_usual_strides(any_device, name):
    """With others, a torch batch norm that came next would give wrong gradients on a CPU."""
    x = random_map(SHAPE, any_device)
    assert build(name, any_device)(x).stride() == x.stride()


@every_block
def test_an_empty_batch(any_device, name):
    module, x = build(name, any_device), torch.zeros(0, CHANNELS, 5, 7, device=any_device)
    found = results(module, [x], "fused")
    assert found["output"].shape == x.shape
    assert_same_results(found, results(module, [x], "reference"), rtol=0, atol=0, equal_nan=True)


@every_block
@every_dtype
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_float32_weights(native_device, name, dtype, low):
    module, x = build(name, native_device), random_map((4, CHANNELS, 9, 11), native_device, dtype)
    exact = results(copy.deepcopy(module).double(), [x.double()], "reference")
    module.forward = torch.autocast(native_device.type, low)(module.forward.__func__).__get__(
        module
    )
    fused, eager = (results(module, [x], backend) for backend in ("fused", "reference"))
    for key, truth in exact.items():
        assert fused[key].dtype == eager[key].dtype
        own = max(2 * relative_error(eager[key], truth), torch.finfo(low).eps / 2)
        assert relative_error(fused[key], truth) <= own, key


def test_pfem_with_float32_input_and_16_bit_branches(device):
    module = build("PFEM", device)
    x, first, second = (
        random_map(SHAPE, device, d) for d in (torch.float32, *[torch.bfloat16] * 2)
    )
    norms = (module.bn_gate, module.bn1x1, module.bn3x3)
    found = rsfast.ops.pfem_gate(x, first, second, norms, module.gate)
    torch.testing.assert_close(
        found, rsfast.ops.pfem_gate(x, first.float(), second.float(), norms, module.gate)
    )


@every_block
@pytest.mark.parametrize("frozen", ["all", "every other"])
def test_frozen_parameters(device, name, frozen):
    module = build(name, device)
    for parameter in list(module.parameters())[:: 1 if frozen == "all" else 2]:
        parameter.requires_grad_(False)
    assert_accurate(module, random_map(SHAPE, device))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, inside the interpreter
@every_block
@every_layout
def test_activations_far_from_zero(device, name, layout):
    x = 100 + 0.1 * random_map((2, CHANNELS, 16, 17), device, layout=layout)
    module = build(name, device)
    if name == "EMA":  # small weights, or every sigmoid saturates and hides the variance
        module.conv1x1.weight.data *= 0.01
        module.conv3x3.weight.data *= 0.01
    assert [e for e in errors(module, [x]) if not e.fused <= max(1e-4, 2 * e.eager)] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, inside the interpreter
@every_block
@every_dtype
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_nan_and_infinity_reach_the_output_and_the_gradient(device, name, dtype, bad):
    module, x = build(name, device, dtype), random_map(SHAPE, device, dtype).requires_grad_()
    spoiled = x.detach().clone()
    spoiled[0, 5, 2, 3] = bad
    assert not module(spoiled)[0, 5, 2, 3].isfinite()
    (dx,) = torch.autograd.grad(module(x), x, spoiled)
    assert not dx[0, 5, 2, 3].isfinite()


@every_block
def test_nan_stays_in_its_own_image(native_device, name):
    x = random_map((3, CHANNELS, 5, 7), native_device)
    x[0, :, -1, -1] = float("nan")
    assert build(name, native_device).eval()(x)[1:].isfinite().all()


@every_module
def test_backward_twice_is_bit_identical_without_warnings(device, name):
    module, inputs = build(name, device), inputs_for(name, device)
    leaves = [*(t.requires_grad_() for t in inputs), *module.parameters()]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loss = module(*inputs).square().sum()
        first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


THREADED = {
    "EMA": (lambda: EMA(64, factor=8), (3, 64, 33, 35)),
    "MHSA": (lambda: MHSA(32, 1), (1, 32, 19, 21)),  # fewer heads than threads
    "PFEM": (lambda: PFEM(40), (3, 40, 33, 35)),
    "ConvBNAct": (lambda: ConvBNAct(40, 24, 3, 2), (3, 40, 63, 65)),
}


@every_block
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_thread_counts(name, threads):
    make, shape = THREADED[name]
    module, x, previous = randomise(make()), random_map(shape, "cpu"), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_accurate(module, x)
        assert_same_results(*(results(module, [x], "fused") for _ in range(2)), rtol=0, atol=0)
    finally:
        torch.set_num_threads(previous)


@every_block
def test_calls_from_several_python_threads(name):
    make, shape = THREADED[name]
    module, x, found = randomise(make()).eval(), random_map(shape, "cpu"), []
    workers = [threading.Thread(target=lambda: found.append(module(x))) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    torch.testing.assert_close(found, [module(x)] * 3)


@every_block
def test_offsets_past_two_to_the_31(device, name):
    """The second image starts past 2^31 elements. The pages between are never touched."""
    torch.use_deterministic_algorithms(False)  # it would fill them
    try:
        storage = torch.empty(2**31 + 1000, dtype=torch.float16, device=device)
    except RuntimeError:
        pytest.skip("needs 4 GB of address space")
    shape, strides = (2, CHANNELS, 5, 7), (2**31 + 16, 1, 7 * CHANNELS, CHANNELS)
    x, module = storage.as_strided(shape, strides).normal_(), build(name, device, torch.float16)
    if name == "MHSA":  # whose kernel would see only a Linear's output
        x, module = x.flatten(2).transpose(1, 2), Attention(2)
    assert_same_results(*(results(module, [t], "fused") for t in (x, x.clone())), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EMA", "PFEM gate", "attention", "batch norm"])
def test_more_than_two_to_the_31_elements(any_device, name):
    """One image repeated, so that every image's results are known."""
    ema, block = (
        randomise(m).to(any_device, torch.bfloat16).eval() for m in (EMA(64, factor=8), PFEM(64))
    )
    norms = (block.bn_gate, block.bn1x1, block.bn3x3)
    op, shape = {
        "EMA": (ema, (64, 64, 64)),
        "PFEM gate": (lambda x: rsfast.ops.pfem_gate(x, x, x, norms, block.gate), (64, 64, 64)),
        "batch norm": (lambda x: rsfast.ops.norm_act(x, block.bn_gate), (64, 64, 64)),
        "attention": (lambda x: rsfast.ops.attention(x, 1, value_channels=4096), (64, 4096 + 32)),
    }[name]
    one = torch.randn(1, *shape).to(any_device, torch.bfloat16).requires_grad_()
    many = one.expand(2**31 // 64**3 + 2, *shape)
    with rsfast.use_backend("fused"):
        expected, found = op(one), op(many)
        assert found.numel() > 2**31
        assert torch.equal(found[-1], expected[0])
        if name != "PFEM gate":  # whose three gradients would take 13 GB more
            (dx,) = torch.autograd.grad(found, many, expected.detach().expand_as(found))
            torch.testing.assert_close(dx[-1:], torch.autograd.grad(expected, one, expected)[0])


@pytest.mark.parametrize("make", [lambda: EMA(50, factor=8), lambda: MHSA(50, 8)])
def test_channels_that_do_not_divide(make):
    with pytest.raises(ValueError, match="50 channels do not split into 8"):
        make()


@every_block
@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize("shape", [(2, 24, 5, 7), (CHANNELS, 5, 7)], ids=str)
def test_a_wrong_shape(launches, name, backend, shape):
    with (
        rsfast.use_backend(backend),
        pytest.raises(ValueError, match=rf"12, H, W.*{shape[-3]}, 5, 7"),
    ):
        build(name, "cpu")(torch.zeros(shape))
    assert launches == []


@every_module
def test_mixed_devices(launches, name):
    inputs = inputs_for(name, "cpu")
    inputs[-1] = inputs[-1].to("meta")
    with pytest.raises(ValueError, match="two devices"):
        build(name, "cpu")(*inputs)
    assert launches == []


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("EMA", "conv1x1.bias"), ("PFEM", "bn3x3.weight"), ("ConvBNAct", "bn.bias")],
)
def test_a_parameter_of_the_wrong_size(name, parameter):
    module = build(name, "cpu")
    module.get_parameter(parameter).data = torch.zeros(2)
    with pytest.raises(ValueError, match=r"not one of \(2,\)"):
        module(torch.zeros(SHAPE))
