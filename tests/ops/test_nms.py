import subprocess
from pathlib import Path

import pytest
import torch

import rsfast
from rsfast.ops import kernels, nms
from tests.ops.helpers import random_boxes


@pytest.mark.parametrize("build", [*kernels.instruction_sets(), "reference"])
@pytest.mark.parametrize("count", [0, 1, 700])
@pytest.mark.parametrize("threshold", [0.0, 0.5, 0.7])
def test_matches_torchvision(any_device, build, count, threshold):
    oracle = pytest.importorskip("torchvision.ops")
    boxes, scores, labels = random_boxes(count), torch.rand(count), torch.randint(3, (count,))
    way = ("reference", "") if build == "reference" else ("fused", build)
    with rsfast.use_backend(way[0]), kernels.use_instruction_set(way[1]):
        found = nms(*(t.to(any_device) for t in (boxes, scores, labels)), threshold)
    expected = oracle.batched_nms(boxes.double(), scores.double(), labels, threshold)
    assert found.tolist() == expected.tolist()


def test_ties_keep_the_earlier_box_and_far_coordinates_stay_apart():
    boxes = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 4], [0, 0, 4, 4], [3, 3, 7, 7]]) + 100_000.0
    assert nms(boxes, torch.ones(4), torch.tensor([900, 900, 5, 900]), 0.5).tolist() == [0, 2, 3]


def test_a_crowd_and_a_long_chain(any_device):
    """In the chain, each box's fate hangs on that of the one before it."""
    oracle = pytest.importorskip("torchvision.ops")
    crowd = random_boxes(6000).round() + torch.randint(300, (6000, 2)).repeat(1, 2)
    chain = torch.tensor([0.0, 1000, 10, 1010]) + torch.arange(3000)[:, None] * torch.tensor(
        [2, 0] * 2
    )
    boxes, scores = torch.cat([crowd, chain]), torch.linspace(1, 0, 9000)
    found = nms(*(t.to(any_device) for t in (boxes, scores, torch.zeros(9000))), 0.5)
    assert found.tolist() == oracle.nms(boxes, scores, 0.5).tolist()
    assert found[-1500:].tolist() == list(range(6000, 9000, 2))


def test_the_cuda_kernel_on_emulated_warps(tmp_path):
    here, program = Path(__file__).parent, tmp_path / "nms"
    includes = [f"-I{folder}" for folder in (here / "emulated", here.parents[1] / "csrc")]
    command = ["c++", "-std=c++20", "-pthread", *includes, here / "emulated/nms.cpp", "-o", program]
    subprocess.run(command, check=True)
    boxes, labels = random_boxes(150), (torch.arange(150) >= 101).long()
    rows = torch.column_stack([boxes, 101 * labels]).tolist()
    text = "".join("{} {} {} {} {:.0f}\n".format(*row) for row in rows)
    found = subprocess.check_output(program, input=text, text=True).split()
    kept = pytest.importorskip("torchvision.ops").batched_nms(
        boxes, -torch.arange(150.0), labels, 0.5
    )
    assert [i for i, verdict in enumerate(found) if verdict == "1"] == kept.tolist()
    assert 30 < len(kept) < 120


@pytest.mark.parametrize("build", kernels.instruction_sets())
@pytest.mark.parametrize("threshold", [-0.1, 0.0, 0.4])
def test_the_tree_gives_the_definitions_result_on_odd_boxes(build, threshold):
    sides = 10 ** (torch.rand(900, 2) * 4 - 1)
    boxes = torch.rand(900, 2).repeat(1, 2) * 3000 + torch.cat([-sides, sides], dim=1)
    boxes[:20, 2] = boxes[:20, 0]
    boxes[20:40] = boxes[20:40, [2, 3, 0, 1]]
    boxes[40:44] += torch.diag(torch.tensor([torch.nan, -torch.inf, torch.inf, 1e30]))
    arguments = boxes, torch.rand(900), torch.randint(2, (900,)), threshold
    with rsfast.use_backend("reference"):
        expected = nms(*arguments)
    with rsfast.use_backend("fused"), kernels.use_instruction_set(build):
        assert nms(*arguments).tolist() == expected.tolist()
