"""Has Ultralytics' multi-GPU training run on two CPU processes, over gloo."""

from pathlib import Path
from unittest import mock

import torch
from torch import distributed


def autograd_nodes(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return sorted({node.name() for node in seen})


def on_cpus():
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Trainer(DetectionTrainer):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.world_size, self.ddp = 2, not distributed.is_torchelastic_launched()

        def get_dataset(self):
            if distributed.is_torchelastic_launched():
                distributed.init_process_group("gloo")
            return super().get_dataset()

        def _setup_ddp(self):
            pass

        def _setup_train(self):
            wrap = torch.nn.parallel.DistributedDataParallel.__init__
            with mock.patch.object(
                torch.nn.parallel.DistributedDataParallel,
                "__init__",
                lambda ddp, model, device_ids, **options: wrap(ddp, model, **options),
            ):
                super()._setup_train()

        def final_eval(self):  # Ultralytics' own asks for a GPU
            record = {
                "weights": torch.cat([p.detach().flatten() for p in self.model.parameters()]),
                "loss": self.loss.item(),
                "nodes": autograd_nodes(self.loss),
                "gamma": self.model.module.yaml["gamma"],
            }
            torch.save(record, Path(self.args.project, f"rank{distributed.get_rank()}.pt"))

    return Trainer
