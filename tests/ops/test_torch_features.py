"""The modules inside the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
import torch._dynamo.testing
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import rsfast
from rsfast.diagnostics.accuracy import errors, relative_error, results
from rsfast.ops.operator import Operator
from tests.ops.helpers import (
    BLOCKS,
    CHANNELS,
    Call,
    assert_same_results,
    build,
    every_block,
    every_module,
    inputs_for,
)


@every_module
@pytest.mark.parametrize("training", [True, False])
def test_opcheck_of_every_call(any_device, name, training, monkeypatch):
    calls, call = [], Operator.__call__
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "__call__", lambda op, *a: (calls.append((op, a)), call(op, *a))[1])
        results(build(name, any_device).train(training), inputs_for(name, any_device), "fused")
    assert {op.name.endswith("_backward") for op, _ in calls} == {True, False}
    for op, arguments in calls:
        forward = not op.name.endswith(("_backward", "_into"))
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, keep=forward: t.detach().requires_grad_(keep and t.requires_grad),
            arguments,
        )
        assert set(torch.library.opcheck(op.overload, leaves).values()) == {"SUCCESS"}


@every_module
def test_compile_with_free_sizes(any_device, name, launches):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda m, *xs: m(*xs), backend=counter, fullgraph=True, dynamic=True)
    module = Call(build(name, any_device), lambda m, *xs: m(*xs))
    compilations = set()
    least = 33 if name == "FPAM" else 5  # torch compiles anew for a side of 1
    for size in range(least, least + 4):
        inputs = inputs_for(name, any_device, (3, CHANNELS, size, size + 9))
        found = results(Call(module.inner, compiled), inputs, "fused")
        expected = results(module, inputs, "fused")
        # Compiled code sums in another order, which a gradient that all but cancels magnifies.
        rounding = {error.tensor: error.eager for error in errors(module, inputs)}
        assert all(relative_error(found[k], expected[k]) < 1e-5 + rounding[k] for k in expected)
        compilations.add(counter.frame_count)
    if name == "FPAM" and torch.__version__ < "2.14" and len(compilations) > 1:
        pytest.xfail("this torch compiles max_pool2d anew for odd and even sides")
    assert len(compilations) == 1
    assert "torch.ops.rsfast" in counter.graphs[-1].code


@pytest.mark.slow
def test_compile_with_inductor(any_device):
    torch.compiler.reset()
    chain, inputs = (
        nn.Sequential(*(build(n, any_device) for n in BLOCKS)),
        inputs_for("EMA", any_device),
    )
    compiled = Call(chain, torch.compile(lambda m, x: m(x), fullgraph=True))
    expected = results(Call(chain, lambda m, x: m(x)), inputs, "fused")
    assert_same_results(results(compiled, inputs, "fused"), expected)


def test_compiled_code_follows_the_back_end():
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("eager")
    module = torch.compile(build("EMA", "cpu"), backend=counter, fullgraph=True)
    for backend in ("fused", "reference"):
        with rsfast.use_backend(backend):
            module(*inputs_for("EMA", "cpu"))
    assert ["torch.ops.rsfast" in graph.code for graph in counter.graphs] == [True, False]


@every_module
def test_activation_checkpointing(any_device, name):
    module, inputs = build(name, any_device), inputs_for(name, any_device)
    ways = [lambda m, *xs: checkpoint(m, *xs, use_reentrant=False), lambda m, *xs: m(*xs)]
    found, expected = (results(Call(module, way), inputs, "fused") for way in ways)
    # Running statistics aside: a recomputed batch norm updates them again, in eager PyTorch too.
    assert all(
        torch.equal(found[key], expected[key]) for key in found if not key.startswith("inner")
    )


@every_module
def test_saved_tensors_may_come_back_in_another_layout(any_device, name):
    module, inputs = build(name, any_device), inputs_for(name, any_device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)
    ):
        found = results(module, inputs, "fused")
    assert_same_results(found, results(module, inputs, "fused"))


@every_module
def test_deepcopy_pickle_and_inference_mode(name):
    module, inputs = build(name, "cpu").eval(), inputs_for(name, "cpu")
    expected = module(*inputs)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with torch.inference_mode():
            torch.testing.assert_close(twin(*inputs), expected)


@every_module
@pytest.mark.parametrize("batch", [1, 2])
def test_double_backward(any_device, name, batch):
    def gradient(module, *inputs):
        return torch.autograd.grad(module(*inputs).square().sum(), inputs[0], create_graph=True)[0]

    module = Call(build(name, any_device), gradient)
    inputs = inputs_for(name, any_device, (batch, CHANNELS, 5, 7))
    expected = results(module, inputs, "reference")
    assert_same_results(results(module, inputs, "auto"), expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(rsfast.ops.BackendError, match="double backward"):
        results(module, inputs, "fused")


@every_block
def test_torch_func(name):
    module, (x,) = build(name, "cpu").eval(), inputs_for(name, "cpu")
    (expected,) = torch.autograd.grad(module(x.requires_grad_()).sum(), x)
    found = torch.func.grad(lambda x: module(x).sum())(x.detach())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@every_module
def test_meta_tensors(name):
    inputs = [t.requires_grad_() for t in inputs_for(name, "meta")]
    with rsfast.use_backend("fused"):
        build(name, "meta")(*inputs).sum().backward()
    assert inputs[0].grad.shape == inputs[0].shape


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("EMA", "conv3x3"),
        ("PFEM", "conv3x3"),
        ("PFEM", "gate"),
        ("C2f", "m.0.cv2.conv"),
        ("C2f", "cv1.bn"),
    ],
)
def test_a_pruned_layer_is_called(always_kernels, name, layer):
    """Pruning recomputes the weight in a hook, which a kernel that read it directly would miss."""
    module, inputs = build(name, "cpu").eval(), inputs_for(name, "cpu")
    prune.l1_unstructured(module.get_submodule(layer), "weight", 0.5)
    module.get_submodule(layer).weight_orig.data.normal_()
    found = module(*inputs)
    with rsfast.use_backend("reference"):
        torch.testing.assert_close(found, module(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_with_free_height_and_width(tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    chain, path = (
        nn.Sequential(build("ESHA", "cpu"), build("PFEM", "cpu"), build("C2f", "cpu")).eval(),
        tmp_path / "m.onnx",
    )
    free = {0: "batch", 2: "height", 3: "width"}
    shapes = {"dynamic_shapes": (free,)} if dynamo else {"dynamic_axes": {"x": free}}
    torch.onnx.export(
        chain, (torch.randn(2, CHANNELS, 5, 7),), path, input_names=["x"], dynamo=dynamo, **shapes
    )
    x = torch.randn(3, CHANNELS, 9, 4)
    (found,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"x": x.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), chain(x), rtol=1e-4, atol=1e-4)
