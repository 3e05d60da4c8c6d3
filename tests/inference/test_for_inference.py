"""A folded model against the one that it came from."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch import nn

import rsfast
from rsfast.data.resizing import padded_batch
from rsfast.diagnostics.accuracy import calibrated, folding_errors, relative_error, without_tf32
from rsfast.inference import Detector
from rsfast.inference.folding import plan
from rsfast.inference.folding.model import candidates_in
from rsfast.models.weights import Weights
from rsfast.ops import kernels
from rsfast.ops.decoding import candidates_of
from rsfast.ops.devices import resolve_device

pytestmark = pytest.mark.xdist_group("folding")

MODELS = [
    "rs-featfusenet",
    "rs-featfusenet-p2",
    "yolov5n-pfem",
    "yolov3-tiny",
    "ghostnet",
    "mobilenetv3-esha",
    "fessd",
]


@cache
def model_of(name, bands=3):
    options = {"backbone": "resnet18"} if name == "fessd" else {}
    return calibrated(rsfast.create_model(name, 5, bands, **options)).place(resolve_device())


def images_for(model, batch=2, extra=(67, 101)):
    shape = batch, model.architecture.in_channels, *(model.LEAST_SIDE + n for n in extra)
    return torch.rand(shape).to(resolve_device())


def errors(found, exact):
    return torch.tensor(
        [relative_error(found[:, rows], exact[:, rows]) for rows in (slice(4), slice(4, None))]
    )


@pytest.fixture(autouse=True)
def _exact():
    with without_tf32():
        yield


@pytest.mark.parametrize("name", [*MODELS, pytest.param("ssd", marks=pytest.mark.slow)])
def test_every_model_gives_its_output(name):
    images = images_for(model := model_of(name), 1 if "ssd" in name else 2)
    for dtype in (torch.float32, torch.bfloat16):
        assert [e for e in folding_errors(model, images, dtype) if e.share_of_limit > 1] == []
    folded = rsfast.for_inference(model)
    with rsfast.use_backend("reference"):
        plain = folded(images)
    assert errors(plain, (found := folded(images)).double()).max() < 1e-4
    assert (found.dtype, found.is_contiguous()) == (torch.float32, True)


@pytest.mark.parametrize(("bands", "dtype"), [(1, torch.float32), (7, torch.float16)])
def test_other_bands_and_dtypes(bands, dtype):
    images = images_for(model := model_of("yolov8n", bands), 1, (0, 3))
    found = rsfast.for_inference(model, dtype)(images.to(dtype))
    assert errors(found, model(images).double()).max() < 30 * max(1e-6, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["rs-featfusenet", "fessd"])
def test_candidates_are_the_outputs_that_pass(name):
    """The few that pass leave most of the box branch undone, over whatever the last call left."""
    folded = rsfast.for_inference(model := model_of(name))
    size = [model.LEAST_SIDE + n for n in (128, 224)]
    for passing in (30, 3, 1):
        images = [
            torch.randint(256, (3, size[0] - n, size[1] - 9), dtype=torch.uint8) for n in (0, 7)
        ]
        table = candidates_of(folded(padded_batch(images, size).to(resolve_device())))
        conf = table[..., 4].flatten().topk(passing + 1).values[-2:].mean().item()
        found, expected = folded.candidates(images, size, conf), candidates_in(table, conf)
        assert len(found.rows) == passing
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuDNN chooses by the batch")
def test_an_images_result_does_not_depend_on_its_company(monkeypatch):
    folded, images = rsfast.for_inference(model := model_of("rs-featfusenet")), images_for(model, 4)
    together = folded(images)
    assert torch.equal(torch.cat([folded(x) for x in images.split(1)]), together)
    assert torch.equal(folded(images.contiguous(memory_format=torch.channels_last)), together)
    with ThreadPoolExecutor(4) as threads:
        assert torch.equal(torch.cat(list(threads.map(folded, images.split(1) * 3)))[8:], together)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(folded(images), together)


def test_it_is_a_copy_that_behaves_as_a_module():
    model = copy.deepcopy(model_of("yolov5n-pfem")).train()
    folded, images = rsfast.for_inference(model), images_for(model, 1, (0, 0))
    with torch.inference_mode():
        first = folded(images)
    assert model.training
    model.head.classes[0][2].bias += 1
    assert torch.equal(folded(images.requires_grad_()), first)
    for other in (copy.deepcopy(folded), pickle.loads(pickle.dumps(folded)), folded.eval()):
        assert torch.equal(other(images), first)
    folded.load_state_dict(rsfast.for_inference(model).state_dict())
    torch.testing.assert_close(folded(images), model.eval()(images), rtol=1e-4, atol=1e-4)
    assert folded(images[:0]).shape == (0, *first.shape[1:])
    assert folded(images * torch.nan).isnan().all()
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\)"):
        folded(images[:, :2])
    with pytest.raises(RuntimeError, match="cannot be trained"):
        folded.train()
    with pytest.raises(TypeError, match="accelerate"):
        rsfast.for_inference(nn.Conv2d(1, 1, 1))


def test_a_hook_or_a_foreign_layer_still_counts():
    model = copy.deepcopy(model_of("rs-featfusenet"))
    model.neck.fine.cv2.register_forward_hook(lambda _, __, y: y * 2)
    model.backbone.stem[0].bn = nn.GroupNorm(2, 16).to(resolve_device())
    images = images_for(model, 1, (0, 32))
    assert errors(rsfast.for_inference(model)(images), model(images).detach().double()).max() < 1e-4


def test_concatenations_and_residuals_take_no_step_and_maps_share_memory():
    folded = rsfast.for_inference(model_of("rs-featfusenet"))
    planned = plan.Plan(folded.model, plan.Job(1, 640, 640, False, 1), resolve_device())
    assert {step.function.__name__ for step in planned._steps} == {
        "convolve",
        "max_pool",
        "gate_gains",
        "ema",
        "attend",
        "finish",
    }
    assert planned.bytes < 12e6


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run these kernels")
def test_a_whole_model_in_tritons_interpreter():
    images = images_for(model := model_of("rs-featfusenet"), 1, (0, 32))
    with kernels.use_instruction_set(kernels.INTERPRETER), rsfast.use_backend("fused"):
        found = rsfast.for_inference(model, torch.float16)(images)
    assert errors(found, model(images).double()).max() < 0.01


@pytest.mark.parametrize("fault", [None, "frozen", "refused"])
def test_a_graph_is_used_only_if_it_replays_the_launches(monkeypatch, recwarn, fault):
    images, result = torch.rand(1, 2, 3), torch.zeros(1, 2, 3)
    given = images.clone()

    def run():
        result.copy_(images)
        images.zero_()  # as later maps take its memory
        return result

    def capture(function):
        if fault == "refused":
            raise RuntimeError("operation not permitted\nwhen stream is capturing")
        return (lambda: result.zero_()) if fault else (lambda: function())

    monkeypatch.setattr(plan, "CudaCapture", lambda: capture)
    chosen = plan._graphed(run, images, ...)
    assert (chosen is run, len(recwarn)) == (bool(fault), bool(fault))
    assert torch.equal(chosen(), given)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error")
def test_cuda_graphs_follow_new_images_and_sizes():
    folded = rsfast.for_inference(model := model_of("rs-featfusenet"), torch.float16)
    for extra in [(64, 64), (96, 32), (320, 320)] * 4:
        images = images_for(model, 2, extra)
        assert errors(folded(images), model(images).double()).max() < 0.01


def test_a_model_that_overflows_float16_goes_on_in_float32():
    model = copy.deepcopy(model_of("yolov3-tiny"))
    model.backbone.stem[0].bn.bias += 1e5
    model.backbone.stem[2].conv.weight *= 1e-5
    weights, image = (
        Weights(model, tuple("abcde"), 64),
        torch.randint(256, (50, 64, 3)).byte().numpy(),
    )
    with pytest.warns(UserWarning, match="overflows float16"):
        found = Detector(weights, "float16").predict(image, 0)
    assert found.rows() == Detector(weights, "float32").predict(image, 0).rows() != []
