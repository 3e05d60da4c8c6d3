import copy

import pytest
import torch

import rsfast
from rsfast.training import optimiser
from rsfast.training.muon import MOMENTUM, levellers
from rsfast.training.optimiser import Optimiser


def test_levelling_is_the_polynomial_of_the_singular_values():
    shapes = [(2, 64, 576), (1, 64, 16), (3, 16, 16), (1, 64, 64)]
    stacks = [torch.randn(s) * torch.logspace(0, -4, s[1])[:, None] * 1e-5 for s in shapes]
    for x, leveller in zip(stacks, levellers(stacks), strict=True):
        u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
        s = s / s.norm(dim=1, keepdim=True)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        torch.testing.assert_close((leveller @ x).double(), u * s[:, None] @ v, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_gradient_of_next_to_no_rank_gives_a_small_update(rank):
    x = torch.randn(4, 128, rank) @ torch.randn(4, rank, 4608)
    assert (levellers([x])[0] @ x).norm(dim=(1, 2)).max() <= 1.3 * rank


@pytest.mark.parametrize("placed", [False, True])
def test_steps_agree_with_torchs_muon_and_adamw(placed):
    model = rsfast.create_model("yolov8n-esha", 20)
    model = model.place(torch.device("cpu")) if placed else model
    start, ours = copy.deepcopy(model.state_dict()), Optimiser(model)
    matrix, others = "head.boxes.1.0.conv.weight", ("head.boxes.0.2.weight", "head.boxes.0.2.bias")
    twins = {matrix: start[matrix].flatten(1).clone(), **{n: start[n].clone() for n in others}}
    decay = {"weight_decay": optimiser.WEIGHT_DECAY}
    muon = {"momentum": MOMENTUM, "adjust_lr_fn": "match_rms_adamw"}
    theirs = [
        torch.optim.Muon([twins[matrix]], **decay, **muon),
        torch.optim.AdamW([twins[others[0]]], **decay),
        torch.optim.AdamW([twins[others[1]]], weight_decay=0),
    ]
    for _ in range(3):
        for p in model.parameters():
            p.grad = torch.randn_like(p)
        for name, twin in twins.items():
            twin.grad = model.get_parameter(name).grad.reshape(twin.shape).clone()
        for own in (ours, *theirs):
            own.step()
    for name, twin in twins.items():
        moved = model.get_parameter(name) - start[name]
        error = (moved - (twin.view(moved.shape) - start[name])).norm() / moved.norm()
        assert error < (0.03 if name == matrix else 1e-3)  # torch's Muon works in bfloat16


def test_a_lowered_matmul_precision_neither_reaches_the_step_nor_is_lost():
    model = rsfast.create_model("yolov8n", 2)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    twin = copy.deepcopy(model)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        q.grad = p.grad
    Optimiser(model).step()
    torch.set_float32_matmul_precision("medium")
    try:
        Optimiser(twin).step()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
