"""What only a real GPU can show. The other tests in this folder use one too, where there is one."""

import copy

import pytest
import torch
import torch.nn.functional as F

import rsfast
from rsfast import ops
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.diagnostics.accuracy import randomise, results
from rsfast.diagnostics.cases import laid_out
from rsfast.nn import MHSA
from rsfast.ops.replay import Replayed
from rsfast.training.trainer import Trainer
from tests.models.helpers import random_targets
from tests.ops.helpers import (
    assert_accurate,
    assert_same_results,
    build,
    every_block,
    every_layout,
    every_module,
    inputs_for,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@every_module
def test_a_side_stream(name):
    module, inputs = build(name, "cuda"), inputs_for(name, "cuda")
    expected, stream = results(module, inputs, "fused"), torch.cuda.Stream()
    late = [torch.zeros_like(t) for t in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), rsfast.use_backend("fused"):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would see the zeros
        found = module(*(a.copy_(b) for a, b in zip(late, inputs, strict=True)))
    torch.cuda.synchronize()
    assert torch.equal(found, expected["output"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_module
def test_the_second_gpu(name):
    assert_accurate(build(name, "cuda:1"), *inputs_for(name, "cuda:1"))
    assert torch.cuda.current_device() == 0


@every_module
def test_graph_capture(name):
    module, inputs = build(name, "cuda"), inputs_for(name, "cuda")

    def step():
        leaves = [t.detach().requires_grad_() for t in inputs]
        y = module(*leaves)
        return {"y": y.detach(), "dx": torch.autograd.grad(y.square().sum(), leaves[0])[0]}

    graph = torch.cuda.CUDAGraph()
    with rsfast.use_backend("fused"):
        step()
        with torch.cuda.graph(graph):
            found = step()
        inputs[0].mul_(1.5)
        graph.replay()
        assert_same_results(found, step())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["rs-featfusenet", "ghostnet-pfem", "mobilenetv3", "fessd", "ssd"])
def test_the_detectors_loss_equals_the_cpus(name, dtype):
    model = rsfast.create_model(name, 3)
    images, targets = torch.rand(2, 3, 320, 320), random_targets(20, 2, 3, (160, 160))
    expected = sum(model(images, targets).values())
    with (
        rsfast.use_backend("fused"),
        torch.autocast("cuda", torch.bfloat16, dtype is torch.bfloat16),
    ):
        found = sum(model.cuda()(images.cuda(), targets.cuda()).values())
    found.backward()
    assert found.item() == pytest.approx(
        expected.item(), rel=1e-3 if dtype is torch.float32 else 0.1
    )
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.filterwarnings("error:Training goes on without")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_graphs_train_as_eager_steps_do(dtype):
    model, sizes = (
        rsfast.create_model("rs-featfusenet", 3),
        [(4, 30), (4, 0), (3, 9), (4, 2000)] * 2,
    )
    batches = [
        (
            torch.rand(n, 3, 160, 160).to("cuda", dtype),
            random_targets(boxes, n, 3, (160, 160)).cuda(),
        )
        for n, boxes in sizes
    ]
    curves = []
    for graphs in (False, True):
        trainer = Trainer(
            copy.deepcopy(model).place(torch.device("cuda")), 3000, dtype, graphs=graphs
        )
        curves.append([sum(step.values()) for step in trainer.fit(batches)])
        assert trainer.model.backbone.stem[0].bn.num_batches_tracked == len(batches)
    assert len(trainer.gradients.recordings) == 2
    assert trainer.optimiser.directions.replay is not None
    assert curves[1] == pytest.approx(curves[0], rel=0.02)


@pytest.mark.filterwarnings("error:Training goes on without")
@pytest.mark.parametrize(
    ("name", "options"), [("fessd", {}), ("ssd", {}), ("yolov5n", {"box_loss": "wiou-v3"})]
)
def test_the_other_losses_replay_from_a_graph(name, options):
    model = rsfast.create_model(name, 3, **options).place(torch.device("cuda"))
    trainer = Trainer(model, 3000, torch.bfloat16)
    batch = torch.rand(2, 3, 320, 320).cuda(), random_targets(30, 2, 3, (320, 320)).cuda()
    assert len(list(trainer.fit([batch] * 3))) == 3
    assert len(trainer.gradients.recordings) == 1


@pytest.mark.parametrize("cache_bytes", [0, None])
def test_batches_equal_the_cpus(scenes, monkeypatch, cache_bytes):
    monkeypatch.setattr("rsfast.data.batches.WINDOW_BYTES", 0)
    samples = open_dataset(scenes).samples
    on_cpu, on_gpu = (
        list(
            TrainingBatches(samples, 64, 2, 0, torch.device(name), cache_bytes=cache_bytes).epoch(1)
        )
        for name in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-4, check_device=False)


def test_heads_too_wide_for_shared_memory(launches):
    assert_accurate(randomise(MHSA(512, 1)).cuda(), torch.randn(2, 512, 5, 7, device="cuda"))
    assert launches == []


@every_module
@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_replayed_launches_give_tritons_own_bits(name, layout, dtype, monkeypatch):
    def outcome():
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return results(module, inputs, "fused")

    module = build(name, "cuda", dtype)
    for _ in range(2):  # the first records, on other tensors
        inputs = [laid_out(t.to(dtype), layout) for t in inputs_for(name, "cuda")]
        replayed = outcome()
    monkeypatch.setattr(Replayed, "__call__", lambda self, *a: self.launcher(*a))
    assert_same_results(replayed, outcome(), rtol=0, atol=0)


@every_block
def test_a_second_call_does_not_go_through_triton(name, monkeypatch):
    module, inputs = build(name, "cuda", torch.float16), inputs_for(name, "cuda")
    expected = results(module, [inputs[0].half()], "fused")
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", None)
    assert_same_results(results(module, [inputs[0].half()], "fused"), expected)


def test_a_recording_tells_apart_aliases_alignments_and_options():
    norm, memory = (
        randomise(torch.nn.BatchNorm2d(16)).cuda().eval(),
        torch.randn(600, device="cuda"),
    )
    x, other, shifted = (memory[i : i + 256].view(1, 16, 4, 4) for i in (0, 256, 1))
    for maps, slope in [((x, x), 0.1), ((x, other), 0.1), ((shifted, x), 0.1), ((x, x), 0.3)]:
        with rsfast.use_backend("fused"):
            found = ops.norm_act(maps[0], norm, maps[1], activation="leaky_relu", slope=slope)
        torch.testing.assert_close(found, F.leaky_relu(norm(maps[0]), slope) + maps[1])


def test_running_out_of_gpu_memory_says_what_to_change(scenes, tmp_path):
    pytest.importorskip("faster_coco_eval")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="Lower --batch"):
            rsfast.train(scenes, imgsz=1280, out=tmp_path, progress=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
