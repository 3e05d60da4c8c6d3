"""Each of two processes runs this, and saves what it saw.

python -m tests.pipeline.two_processes DATA FOLDER DEVICE
"""

import copy
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rsfast
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.evaluation import Validation
from rsfast.processes import joining
from rsfast.training import run
from rsfast.training.session import Session
from rsfast.training.trainer import Trainer
from tests.models.helpers import random_targets
from tests.pipeline.helpers import QUICK


def batch_of(rank, device):
    """The second has no boxes."""
    torch.manual_seed(rank)
    return torch.rand(2, 3, 64, 64).to(device), random_targets(
        9 * (1 - rank), 2, 2, (64, 64), (8, 40)
    ).to(device)


def one_step(processes, device):
    """Both start from other weights. torch's own DDP is the oracle."""
    torch.manual_seed(processes.rank)
    model = rsfast.create_model("rs-featfusenet", 2).place(device)
    twin, batch = DistributedDataParallel(copy.deepcopy(model)), batch_of(processes.rank, device)
    Trainer(model, 9, torch.float32, processes=processes).step(*batch)
    sum(twin(*batch).values()).backward()
    torch.nn.utils.clip_grad_norm_(twin.parameters(), 10)
    return [torch.cat([p.grad.flatten() for p in m.parameters()]).cpu() for m in (model, twin)]


def main(data, folder, name):
    device, folder, seen = torch.device(name), Path(folder), {}
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo")  # which, unlike NCCL, lets two processes share a GPU
    run_epoch, run._draw = Session.run_epoch, lambda *_: None

    def watched(session, on_step):
        epoch = run_epoch(session, on_step)
        seen["state"], seen["own images"] = session.trainer.snapshot(), session.validate.images
        alone = Validation(session.validate.detector, session.val, session.dataset.names)
        seen["metrics"] = session.validate(), alone()
        return epoch

    Session.run_epoch = watched
    options = QUICK | {"epochs": 2, "batch": 5, "device": name, "sync_bn": device.type == "cuda"}
    rsfast.train(data, out=folder / "whole", **options)
    rsfast.train(data, out=folder / "parts", until=lambda _: dist.get_rank() == 1, **options)
    seen["history"] = rsfast.train(out=folder / "parts", resume=True, device=name).history
    with joining(device) as processes:
        seen["gradients"] = one_step(processes, device)
        batches = TrainingBatches(open_dataset(data).samples, 64, 5, 0, device, processes=processes)
        seen["images"] = [images.cpu() for images, _ in batches.epoch(1)]
    torch.save(seen, folder / f"{processes.rank}.pt")

    # The last act: one dies, and the other must not wait for it.
    def until(_):
        if processes.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    rsfast.train(data, out=folder / "broken", until=until, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
