"""From a tensor, a file and a scene to boxes."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import rsfast
from benchmarks import peer, scenes
from benchmarks.report import Accuracy, Inference
from rsfast.data import open_dataset
from rsfast.data.rasters import Raster
from rsfast.data.resizing import read_resized
from rsfast.data.windows import Window
from rsfast.diagnostics.accuracy import calibrated
from rsfast.diagnostics.cases import CLASSES
from rsfast.diagnostics.speed import race
from rsfast.evaluation import Validation
from rsfast.framing import Framing
from rsfast.inference import Detector
from rsfast.inference.scenes import Grid, merge_tiles
from rsfast.models.weights import Weights
from rsfast.ops import nms
from rsfast.ops.devices import DTYPES, training_dtype

# NWPU's images have six or seven objects, of ten anchors each. An untrained model's boxes do not
# suppress one another, so in a scene it gets one anchor for each, lest the peer's merging suffer.
PASSING_IN_AN_IMAGE, PASSING_IN_A_TILE = 70, 7


class Timed:
    def __init__(self, function, device, calls=1):
        self.function, self.device, self.calls = function, device, calls

    def run(self, seconds, at_least):
        times, deadline = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline or len(times) < at_least:
            self.function()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / self.calls)
        return times


def beside(work, times, target):
    ours = times.pop("rsfast")
    fastest = min(times, key=times.get)
    return Inference(work, "ms", ours, times[fastest], fastest, target)


def with_bfloat16(device, target):
    return target if device.type == "cpu" and training_dtype(device) is torch.bfloat16 else None


def openvino_ways(model, images, precision, folder):
    """On rsfast's folded graph at a fixed size: one request, and one stream for each thread."""
    Path.home().joinpath("intel").mkdir(exist_ok=True)
    if not (consent := Path.home() / "intel/openvino_telemetry").exists():
        consent.write_text("0")
    import openvino

    rsfast.export(
        Detector(Weights(model, tuple(map(str, range(CLASSES))), 640)), path := folder / "m.onnx"
    )
    core, threads, pixels = openvino.Core(), torch.get_num_threads(), images.numpy()

    def compiled(batch, streams):
        (graph := core.read_model(path)).reshape([batch, *images.shape[1:]])
        hint = {"float32": "f32", "bfloat16": "bf16"}[precision]
        options = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
        }
        return core.compile_model(graph, "CPU", options)

    request = compiled(len(images), 1).create_infer_request()
    ways = {"OpenVINO": lambda: request.infer(pixels, share_inputs=True, share_outputs=True)}
    if len(images) > 1:
        queue = openvino.AsyncInferQueue(compiled(1, threads))
        ways["OpenVINO, streams"] = lambda: (
            [queue.start_async(x[None]) for x in pixels],
            queue.wait_all(),
        )
    return ways


def compiled_ways(model, images, precision):
    torch.compiler.reset()
    compiled = torch.compile(model.to(DTYPES[precision]), mode="reduce-overhead")

    @torch.no_grad()
    def call():
        with rsfast.use_backend("reference"):
            compiled(images)

    return {"torch.compile, reduce-overhead": call}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("is_batch", [False, True])
def test_network(record, device, tmp_path, precision, is_batch):
    on_gpu = device.type == "cuda"
    if precision == "float16" and not on_gpu:
        pytest.skip("CPUs have no use for float16")
    model = calibrated(rsfast.create_model("rs-featfusenet", CLASSES)).place(device)
    images = torch.rand((32 if on_gpu else 8) if is_batch else 1, 3, 640, 640, device=device)
    folded = rsfast.for_inference(model, DTYPES[precision])
    if on_gpu:
        images = images.to(DTYPES[precision], memory_format=torch.channels_last)
        ways = compiled_ways(model, images, precision)
    else:
        ways = openvino_ways(model, images, precision, tmp_path)
    ways["rsfast"] = lambda: folded(images)
    times = race({name: Timed(way, device) for name, way in ways.items()}, 10)
    record(beside(f"RS-FeatFuseNet, batch {len(images)}, {precision}", times, 1.5 if on_gpu else 1))


@pytest.fixture(scope="module")
def held_out(nwpu):
    return open_dataset(nwpu).split("val")


def test_file_to_boxes(record, device, held_out, tmp_path):
    images = [read_resized(Raster(sample.image), (640, 512)) for sample in held_out[::4]]
    checkpoint = peer.write_checkpoint(tmp_path / "n.pt", images, PASSING_IN_AN_IMAGE)
    detector, theirs = rsfast.load(checkpoint, device), peer.ultralytics().YOLO(checkpoint)
    paths, threads = [sample.image for sample in held_out[::2]], torch.get_num_threads()
    theirs.predict(paths[0], device=device, verbose=False)
    torch.set_num_threads(threads)  # it chooses its own number
    ways = {
        "rsfast": lambda: [detector.predict(path) for path in paths],
        "Ultralytics": lambda: [
            theirs.predict(path, device=device, verbose=False) for path in paths
        ],
    }
    times = race({name: Timed(way, device, len(paths)) for name, way in ways.items()}, 0)
    record(beside("An NWPU file to boxes, `yolov8n`", times, with_bfloat16(device, 2)))


@pytest.mark.parametrize("side", [12_000, 40_000], ids=["large", "huge"])
def test_scene(record, device, held_out, tmp_path, side):
    pytest.importorskip("rasterio")
    scenes.write_square(path := tmp_path / "scene.tif", held_out, side)
    with Raster(path) as scene:
        corners = [(x, y) for x in range(0, 11_000, 1000) for y in (0, 3100, 6200)]
        tiles = [read_resized(scene, (640, 640), Window(x, y, 640, 640)) for x, y in corners]
    checkpoint = peer.write_checkpoint(tmp_path / "n.pt", tiles, PASSING_IN_A_TILE)
    work, (seconds, megabytes, boxes) = (
        f"A {side:,} px scene",
        scenes.run_over("rsfast", checkpoint, path, device),
    )
    results = [
        Inference(
            f"{work}: memory, in {seconds:.0f} s for {boxes:,} boxes",
            "MB",
            megabytes,
            400,
            "the limit",
            1,
        )
    ]
    if side == 12_000:
        theirs = scenes.run_over("sahi", checkpoint, path, device)
        results.append(Inference(f"{work}: memory", "MB", megabytes, theirs[1], "SAHI"))
        results.append(Inference(work, "s", seconds, theirs[0], "SAHI", with_bfloat16(device, 2.5)))
    path.unlink()
    record(*results)


@pytest.mark.parametrize(("extent", "classes"), [(640, 20), (640, 1), (12_000, 10)])
def test_nms(record, device, extent, classes):
    from torchvision.ops import batched_nms

    torch.manual_seed(0)
    corners, sides = torch.rand(3000, 2) * extent, 10 + 70 * torch.rand(3000, 2)
    boxes = torch.cat([corners, corners + sides], 1).repeat(10, 1) + 2 * torch.randn(30_000, 4)
    given = boxes, torch.randperm(30_000) / 30_000, torch.randint(classes, (3000,)).repeat(10)
    arguments = *(t.to(device) for t in given), 0.7
    assert torch.equal(nms(*arguments).cpu(), batched_nms(*given, 0.7))
    ways = {"rsfast": lambda: nms(*arguments), "torchvision": lambda: batched_nms(*arguments)}
    times = race({name: Timed(way, device) for name, way in ways.items()}, 2)
    record(
        beside(
            f"NMS of 30,000 boxes of {classes} class{'es' * (classes > 1)} in {extent:,} px",
            times,
            3,
        )
    )


def test_merging(record, device):
    """70,000 objects, each as every tile that reaches it would see it."""
    rng, grid = np.random.default_rng(0), Grid((12_000, 12_000), Framing.usual(640), 0.2)
    corners = rng.uniform(0, 11_950, (70_000, 2))
    objects, parts = np.hstack([corners, corners + rng.uniform(10, 50, corners.shape)]), []
    for tile, window in enumerate(grid.boxes(np.arange(len(grid)))):
        seen = objects.clip(window[[0, 1, 0, 1]], window[[2, 3, 2, 3]])
        seen = seen[(seen[:, 2:] > seen[:, :2] + 2).all(1)]
        parts.append(
            np.column_stack([seen, rng.random(len(seen)), np.tile([0, tile], (len(seen), 1))])
        )
    table = np.concatenate(parts)

    def merge():
        merged = torch.from_numpy(merge_tiles(table[:, :6], table[:, 6].astype(int), grid)).float()
        return nms(merged[:, :4], merged[:, 4], merged[:, 5], 0.7)

    times = race({"rsfast": Timed(merge, torch.device("cpu"))}, 0) | {"the limit": 1000}
    record(beside(f"Merging {len(table):,} boxes of 70,000 objects", times, 1))


def test_help(record):
    command = [sys.executable, "-m", "rsfast", "--help"]
    times = race(
        {"rsfast": Timed(lambda: subprocess.check_output(command), torch.device("cpu"))}, 0
    )
    record(beside("`rsfast --help`", times | {"the limit": 500}, 1))


@pytest.mark.parametrize("work", ["predict, one image", "predict, 100 images", "val", "export"])
def test_command(record, device, nwpu, held_out, tmp_path, work):
    """Whole processes. Both draw what they predict, and neither plots what it validates."""
    images = [read_resized(Raster(sample.image), (640, 512)) for sample in held_out[::4]]
    weights = peer.write_checkpoint(tmp_path / "n.pt", images, PASSING_IN_AN_IMAGE)
    data, files = peer.write_dataset(nwpu, tmp_path), tmp_path / "images/val"
    on = [f"--device={device}"], [f"device={device}"]
    ours, theirs = {
        "predict, one image": ([files / "0.jpg", *on[0]], [f"source={files / '0.jpg'}", *on[1]]),
        "predict, 100 images": ([files, *on[0]], [f"source={files}", *on[1]]),
        "val": ([data, *on[0]], [f"data={data}", "plots=False", *on[1]]),
        "export": (["--out=ours.onnx"], ["format=onnx", "dynamic=True", "simplify=False"]),
    }[work]
    verb, programs = work.partition(",")[0], Path(sys.executable).parent
    commands = {
        "rsfast": [programs / "rsfast", verb, f"--weights={weights}", *ours],
        "Ultralytics": [programs / "yolo", verb, f"model={weights}", *theirs],
    }

    def seconds(command):
        (tmp_path / "ours.onnx").unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(command, cwd=tmp_path, check=True)
        return time.perf_counter() - start

    turns = [[seconds(command) for command in commands.values()] for _ in range(3)]
    record(Inference(f"The command: {work}", "s", *np.median(turns, axis=0), "Ultralytics", 1))


def test_accuracy(record, request, device, nwpu, held_out, tmp_path):
    weights, names = request.config.getoption("--weights"), open_dataset(nwpu).names

    def points(samples, precision):
        found = Validation(rsfast.load(weights, device, precision), samples, names)()
        return 100 * found.map50, 100 * found.map50_95

    alone, mosaic = points(held_out, "float32"), scenes.write_mosaic(tmp_path / "a.tif", held_out)
    record(
        *(
            Accuracy(f"In {name}", points(held_out, name), alone, 0.2)
            for name in ("bfloat16", "float16")
        ),
        Accuracy("As one scene", points([mosaic], "float32"), alone, 1),
    )
