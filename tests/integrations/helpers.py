import copy
from unittest import mock

import torch
from torch import nn

import rsfast
from rsfast.diagnostics.accuracy import relative_error
from rsfast.ops.operator import Operator

_UNCOUNTED = Operator.__call__


class PastedEMA(nn.Module):
    """EMA in the style that it is passed around in. Tests override the last methods."""

    def __init__(self, channels, factor=4):
        super().__init__()
        self.groups, k = factor, channels // factor
        self.softmax = nn.Softmax(-1)
        self.agp = nn.AdaptiveAvgPool2d((1, 1))
        self.pool_h, self.pool_w = nn.AdaptiveAvgPool2d((None, 1)), nn.AdaptiveAvgPool2d((1, None))
        self.gn = nn.GroupNorm(k, k)
        self.conv1x1, self.conv3x3 = nn.Conv2d(k, k, 1), nn.Conv2d(k, k, 3, padding=1)

    def forward(self, x):
        b, c, h, w = x.size()
        g = x.reshape(b * self.groups, -1, h, w)
        strips = torch.cat([self.pool_h(g), self.pool_w(g).permute(0, 1, 3, 2)], dim=2)
        rows, columns = torch.split(self.conv1x1(strips), [h, w], dim=2)
        first = self.gn(g * rows.sigmoid() * columns.permute(0, 1, 3, 2).sigmoid())
        second = self.conv3x3(g)
        z = self.weigh(first, second) + self.weigh(second, first)
        return self.finish(x, (g * self.gate(z.reshape(-1, 1, h, w))).reshape(b, c, h, w))

    def weigh(self, by, maps):
        return torch.matmul(self.softmax(self.agp(by).flatten(2).permute(0, 2, 1)), maps.flatten(2))

    def gate(self, z):
        return z.sigmoid()

    def finish(self, x, y):
        return y


def with_random_norms(model):
    """Convolutions keep their initial weights, under which a deep model is well conditioned."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm) and layer.affine:
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(0, 0.3)
            if getattr(layer, "running_mean", None) is not None:
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
    return model


def tensors_in(output):
    if isinstance(output, torch.Tensor):
        return [output]
    parts = output.values() if isinstance(output, dict) else output
    return [tensor for part in parts for tensor in tensors_in(part)]


def step(model, *inputs, backend="fused"):
    """Outputs, gradients and buffers, each as one vector."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    for parameter in model.parameters():
        parameter.grad = None
    torch.manual_seed(1)
    with rsfast.use_backend(backend):
        output = torch.cat([t.flatten() for t in tensors_in(model(*(x.clone() for x in inputs)))])
        output.backward(torch.randn(output.shape).to(output))
    gradients = [t.grad for t in (*inputs, *model.parameters()) if t.grad is not None]
    parts = {"output": [output], "gradients": gradients, "buffers": list(model.buffers())}
    return {name: torch.cat([t.detach().flatten() for t in p]) for name, p in parts.items() if p}


def assert_agree(found, expected, limit=1e-4):
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error <= limit} == {}


def accelerated_copy(model):
    """The probes' launches are kept from the `launches` fixture."""
    clone = copy.deepcopy(model)
    with mock.patch.object(Operator, "__call__", _UNCOUNTED):
        return clone, rsfast.accelerate(clone)


def assert_unchanged_by_accelerate(model, *inputs, limit=1e-4, backend="fused"):
    """In training and in evaluation. Returns the report."""
    fast, report = accelerated_copy(with_random_norms(model))
    for training in (True, False):
        found = step(fast.train(training), *inputs, backend=backend)
        assert_agree(found, step(model.train(training), *inputs, backend="auto"), limit)
    return report


def assert_as_accurate_as_before(model, x, backend="fused", layout=torch.preserve_format):
    """For deep models, whose own float32 gradients are 1e-4 from float64's. Returns the report."""
    fast, report = accelerated_copy(with_random_norms(model))
    fast.to(memory_format=layout)
    double = copy.deepcopy(model).double()
    for training in (True, False):
        exact, before = (
            step(m.train(training), t, backend="auto")
            for m, t in ((double, x.double()), (model, x))
        )
        for name, found in step(fast.train(training), x, backend=backend).items():
            limit = max(1e-4, 2 * relative_error(before[name], exact[name]))
            assert relative_error(found, exact[name]) <= limit, name
    return report
