"""timm's networks give their own maps on rsfast's blocks. SSD's priors are in their places."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F

import rsfast
from rsfast.models.ssd.head import LEVELS, SMALLEST


@pytest.fixture(params=["mock", pytest.param("hub", marks=pytest.mark.slow)])
def published(request, monkeypatch):
    """A copy of the network that `pretrained` last fetched: from the hub, or made up here."""
    create, kept = timm.create_model, []

    def fetch(name, pretrained, **options):
        assert pretrained
        if request.param == "hub":
            kept.append(create(name, True, **options))
            return create(name, True, **options)
        options |= {"num_classes": 0}
        kept.append(create(name, **options))
        for key, tensor in kept[-1].state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5) if key.endswith(("var", "weight")) else tensor.normal_(
                    0, 0.1
                )
        return copy.deepcopy(kept[-1])

    monkeypatch.setattr(timm, "create_model", fetch)
    return lambda: kept[-1].eval()


def standardised(images, network):
    mean, std = (
        torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    return (images - mean) / std


@torch.no_grad()
def test_resnet18(published):
    model = rsfast.create_model("fessd", backbone="resnet18", pretrained=True).eval()
    images, theirs = torch.rand(1, 3, 300, 311), published()
    expected = theirs.forward_intermediates(
        standardised(images, theirs), 3, intermediates_only=True
    )
    torch.testing.assert_close(model.backbone(images)[:3], expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_mobilenetv3(published):
    model = rsfast.create_model("mobilenetv3", pretrained=True).eval()
    images, theirs = torch.rand(2, 3, 96, 75), published()
    x, expected = theirs.bn1(theirs.conv_stem(standardised(images, theirs))), []
    for group in theirs.blocks[:5]:
        expected.append(x := group(x))
    del expected[2]
    torch.testing.assert_close(model.backbone(images), expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_vgg16(published):
    model = rsfast.create_model("ssd", pretrained=True).eval()
    images, theirs = torch.rand(1, 3, 64, 96), published()
    first = theirs.features[:23](standardised(images, theirs))
    second = F.max_pool2d(theirs.features[23:30](first), 3, 1, 1)
    fc6, fc7 = theirs.pre_logits.fc1, theirs.pre_logits.fc2
    second = F.conv2d(second, fc6.weight[::4, :, ::3, ::3], fc6.bias[::4], 1, 6, 6).relu()
    second = F.conv2d(second, fc7.weight[::4, ::4], fc7.bias[::4]).relu()
    found = model.backbone.stages[0](images)
    torch.testing.assert_close(found, first, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.backbone.stages[1](found), second, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backbone", ["vgg16", "resnet18"])
def test_six_levels_and_8732_priors_at_300_px(backbone):
    with torch.device("meta"):
        model = rsfast.create_model("fessd", 7, backbone=backbone).eval()
        images = torch.empty(1, 3, 300, 300)
    assert [x.shape[2] for x in model.features(images)] == [38, 19, 10, 5, 3, 1]
    assert model(images).shape == (1, 11, 8732)


def test_a_cells_outputs_belong_to_the_priors_around_it():
    """Also in a model cast to 16 bits, at an oblong size."""
    head = rsfast.create_model("ssd", 2, backbone="resnet18").head.bfloat16()
    maps = [torch.zeros(1, b.conv.in_channels, 9, 40, dtype=torch.bfloat16) for b in head.boxes]
    for level, (stride, first, ratios) in enumerate(LEVELS):
        head.boxes[level].conv.weight.data.zero_()[:, 0, 1, 1] = 1
        maps[level][0, 0, 2, 37] = 1
        offsets, _, priors = head(maps)
        maps[level].zero_()
        low, high = priors[offsets[0].round().any(1)].chunk(2, dim=1)
        assert ((low + high) / 2 == torch.tensor([37, 2]) * stride + first).all()
        widths, heights = (high - low).T
        expected = [1, 1, *(r for ratio in ratios for r in (ratio, 1 / ratio))]
        assert (widths / heights).tolist() == pytest.approx(expected, rel=1e-3)
        assert widths[0] == SMALLEST + 30 * level
