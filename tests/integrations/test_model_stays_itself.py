"""An accelerated model is still the user's: its state, its hooks, its copies and its exports."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import rsfast
from tests.integrations.helpers import (
    PastedEMA,
    accelerated_copy,
    assert_agree,
    step,
    with_random_norms,
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.add, self.extra = nn.ModuleList([Block(), Block()]), True, None
        self.ema = PastedEMA(8, 2)

    def forward(self, x, scale=1.0):
        for block in self.blocks:
            x = x + block(x) if self.add else block(x)
        return self.ema(x if self.extra is None else self.extra(x)) * scale


@pytest.fixture
def pair(always_kernels):
    model = with_random_norms(Net())
    return accelerated_copy(model)[0], model


@pytest.fixture
def x():
    return torch.randn(2, 8, 9, 7)


def fused_norms(model, x, launches):
    launches.clear()
    step(model, x)
    return launches.count("norm_act_into")


def test_nothing_of_the_model_changes():
    model, calls = with_random_norms(Net()), []
    for layer in (model, model.ema):
        layer.register_forward_hook(lambda *_: calls.append(1))
    model.blocks[0].bn.eval()

    def snapshot():
        tensors = model.state_dict(keep_vars=True)
        return (
            [(name, id(t), t.tolist()) for name, t in tensors.items()],
            [(name, id(m), m.__class__, dict(vars(m))) for name, m in model.named_modules()],
            (repr(model), torch.get_rng_state().tolist(), calls),
        )

    before = copy.copy(snapshot())
    with torch.inference_mode(), torch.autocast("cpu"):
        report = rsfast.accelerate(model)
    assert snapshot() == before
    assert calls == []
    assert str(report).splitlines() == [
        "Fused: 4",
        "  the model: norm + silu + residual",
        "  blocks.0, blocks.1: convolution, norm + silu",
        "  ema: EMA",
        "Passed over: 0",
    ]


def test_twice_is_once_and_restore_undoes_it(pair, x, launches):
    fast, model = pair
    assert rsfast.accelerate(fast) == rsfast.accelerate(fast)
    assert type(fast).__mro__[1] is Net
    assert fused_norms(fast, x, launches) == 2
    rsfast.restore(fast)
    assert [type(m) for m in fast.modules()] == [type(m) for m in model.modules()]
    assert (fused_norms(fast, x, launches), launches) == (0, [])


def test_only_a_module_can_be_accelerated():
    with pytest.raises(TypeError, match=r"nn\.Module, not a str"):
        rsfast.accelerate("yolov8n.pt")


def doubling(_layer, _inputs, output):
    return 2 * output


CHANGES = {
    "a hook on a convolution": lambda m: m.blocks[0].conv.register_forward_hook(doubling),
    "a hook on a norm": lambda m: m.blocks[0].bn.register_forward_hook(doubling),
    "a hook on an activation": lambda m: m.blocks[0].act.register_forward_hook(doubling),
    "a hook on a block": lambda m: m.blocks[0].register_forward_hook(doubling),
    "a backward hook": lambda m: m.blocks[0].bn.register_full_backward_hook(
        lambda _m, gradients, _: (gradients[0] * 2,)
    ),
    "another activation": lambda m: setattr(m.blocks[0], "act", nn.Tanh()),
    "another norm": lambda m: setattr(m.blocks[0], "bn", nn.InstanceNorm2d(8)),
    "another forward": lambda m: setattr(m.blocks[0], "forward", m.blocks[0].conv),
    "a flag": lambda m: setattr(m, "add", False),
    "a layer where there was none": lambda m: setattr(m, "extra", nn.Tanh()),
    "one more block": lambda m: m.blocks.append(m.blocks[0]),
    "a frozen norm": lambda m: m.blocks[0].bn.eval().requires_grad_(False),
    "pruning": lambda m: prune.l1_unstructured(m.blocks[0].conv, "weight", 0.5),
    "a parametrization": lambda m: parametrizations.weight_norm(m.blocks[0].conv),
    "SyncBatchNorm": nn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_the_model_take_effect(pair, x, launches, name, when):
    fast, model = pair
    for module in pair:
        CHANGES[name](module)
    if when == "before":
        rsfast.accelerate(fast)
        launches.clear()
    assert_agree(step(fast, x), step(model, x))
    assert ("norm_act_into" in launches) == (name != "SyncBatchNorm")  # the other block


def test_a_global_hook_sees_every_layer(pair, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m.__class__)):
        for module in pair:
            step(module, x)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_other_calls_reach_the_original(pair, x):
    fast, model = pair
    for call in (lambda m: m(x, 2.0), lambda m: m(x=x), lambda m: m.blocks[0](x[:0])):
        torch.testing.assert_close(call(fast), call(model))
    with pytest.raises(ValueError, match="expected 4D input"):
        fast.eval()(x[0])


def test_a_deep_copy_and_a_replica_are_fused_on_their_own_weights(pair, x, launches):
    fast, model = pair
    clone, replica = copy.deepcopy(fast), fast.blocks[0]._replicate_for_data_parallel()
    replica.conv, replica.bn = clone.blocks[0].conv, clone.blocks[0].bn
    for parameter in fast.parameters():
        parameter.data.zero_()
    assert_agree(step(clone, x), step(model, x))
    assert_agree(step(replica, x), step(model.blocks[0], x))
    assert launches.count("norm_act_into") == 3


def test_a_pickle_holds_the_original(pair):
    assert pickle.loads(pickle.dumps(pair[0])).__class__ is Net
    files = [io.BytesIO(), io.BytesIO()]
    for module, file in zip(pair, files, strict=True):
        torch.save(module, file)
    assert b"rsfast" not in files[0].getvalue()
    assert len(files[0].getvalue()) == len(files[1].getvalue())


def test_a_slice_of_a_sequential(x):
    model = nn.Sequential(*Block().children()).eval()
    torch.testing.assert_close(accelerated_copy(model)[0][:2](x), model[:2](x))


def test_a_model_without_data():
    with torch.device("meta"):
        model = Net()
        assert len(rsfast.accelerate(model).fused) == 4


def test_activation_checkpointing(pair, x):
    wrapped = [nn.Sequential(module) for module in pair]
    for module in wrapped:
        module.forward = lambda x, m=module: checkpoint(m[0], x, use_reentrant=False)
    assert_agree(*(step(module, x) for module in wrapped))


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has none"
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda m, x: torch.compile(m, fullgraph=True, backend="aot_eager"),
        lambda m, x: torch.export.export(m, (x,)).module(),
        lambda m, x: torch.export.export(m, (x,), strict=True).module(),
        lambda m, x: torch.fx.symbolic_trace(m),
        pytest.param(lambda m, x: torch.jit.trace(m, x), marks=needs_torchscript),
        pytest.param(lambda m, x: torch.jit.script(m), marks=needs_torchscript),
        lambda m, x: lambda x: torch.func.vmap(m)(x[None])[0],
    ],
    ids=["compile", "export", "strict export", "fx", "trace", "script", "vmap"],
)
def test_compilers_and_exporters_get_the_original(convert):
    model, x = (
        with_random_norms(nn.Sequential(Block(), Block())).eval(),
        torch.randn(2, 8, 256, 256),
    )
    fast = accelerated_copy(model)[0]
    torch.testing.assert_close(convert(fast, x)(x), model(x), rtol=1e-4, atol=1e-4)
