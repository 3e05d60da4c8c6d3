"""One process's part in a run: its data, its model, and an epoch of training and validating."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

import torch

from rsfast.bands import Scaling, bands_named, limits_named, text_of
from rsfast.data import open_dataset
from rsfast.data.batches import TrainingBatches
from rsfast.data.crops import epoch_length, framing_for
from rsfast.data.pool import CPU_BUDGET
from rsfast.data.rasters import open_source
from rsfast.data.rasters.choice import Choice
from rsfast.data.rasters.scaling import for_deep_values, scaling_of
from rsfast.evaluation import Metrics, Validation
from rsfast.inference import Detector
from rsfast.models import DetectionModel
from rsfast.models.weights import Weights
from rsfast.ops.devices import DTYPES, seeded, training_dtype
from rsfast.processes import Processes
from rsfast.training.checkpoint import Checkpoint
from rsfast.training.history import Epoch
from rsfast.training.memory import check_room
from rsfast.training.settings import Settings, fingerprint
from rsfast.training.start import OPTIONS, initial_model
from rsfast.training.trainer import Trainer

IMAGES_FOR_SCALING = 100
# Few images need small batches, or an epoch has too few updates. Many get what fills a GPU better.
BATCHES, UPDATES_AN_EPOCH = (4, 16), 100


class Session:
    def __init__(
        self,
        settings: Settings,
        earlier: Checkpoint | None,
        device: torch.device,
        processes: Processes,
        cache_bytes: int | None,
        graphs: bool,
        tell: Callable[[str], None],
    ) -> None:
        _check_processes(settings, device, processes)
        self.dataset = data = open_dataset(
            settings.data, settings.format, bands_named(settings.bands)
        )
        if processes.leads:
            data.warn_of_problems()
        self.train, self.val = data.train_and_val(settings.split, settings.val_split)
        self.fingerprint = fingerprint(data.names, (self.train, self.val))
        if len(set(processes.gather(self.fingerprint))) > 1:
            raise ValueError(f"The processes of this run see different data in {settings.data}.")

        model = self._model(settings, earlier, tell).place(device)
        settings = self._decided(settings, model)
        imgsz = model.training_size(settings.imgsz)
        self.dtype = DTYPES.get(settings.precision) or training_dtype(device)
        framing = framing_for(
            self.train + self.val, imgsz, settings.scale, on_map=data.format == "geo"
        )
        batch = settings.batch or _usual_batch(epoch_length(self.train, framing), processes.count)
        self.settings, share = replace(settings, batch=batch), -(-batch // processes.count)
        scaling = earlier.averaged().scaling if earlier else self._scaling(settings)
        self.batches = TrainingBatches(
            *(self.train, framing, batch, settings.seed, device, self.dtype),
            *(cache_bytes, data.bands, processes, scaling),
        )
        if device.type == "cpu":
            check_room(model, min(share, self.batches.pool.count), imgsz, self.dtype)
        if settings.sync_bn:
            model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        steps, graphs = settings.epochs * len(self.batches), graphs and not settings.sync_bn
        pace = model.TUNING_PACE if settings.weights or settings.pretrained else 1.0
        self.trainer = Trainer(
            model, steps, self.dtype, graphs=graphs, processes=processes, pace=pace
        )
        self.history: list[Epoch] = list(earlier.history) if earlier else []
        self.best: Metrics | None = earlier.best if earlier else None
        if earlier:
            self.trainer.restore(earlier.tensors, len(self.history) * len(self.batches))
        self.weights = Weights(
            self.trainer.average,
            data.names,
            imgsz,
            data.bands,
            scaling,
            framing.scale,
            framing.fits_up_to,
        )
        spare = (CPU_BUDGET if cache_bytes is None else cache_bytes) - self.batches.pool.host_bytes
        self.validate = Validation(Detector(self.weights), self.val, data.names, spare, processes)

    def run_epoch(self, on_step: Callable[[float], None]) -> Epoch:
        number, start, losses = len(self.history) + 1, time.perf_counter(), []
        batches = self.batches.epoch(number, (number - 0.5) / self.settings.epochs)
        for step in self.trainer.fit(batches):
            losses.append(step)
            on_step(sum(step.values()))
        found = self.validate()
        if self.best is None or found.map50_95 >= self.best.map50_95:
            self.best = found
        means = {term: fmean(step[term] for step in losses) for term in losses[0]}
        epoch = Epoch(
            *(number, means["box"], means["cls"], means.get("dfl"), found.map50, found.map50_95),
            *(time.perf_counter() - start, found.precision, found.recall),
        )
        self.history.append(epoch)
        return epoch

    @property
    def metrics(self) -> Metrics:
        """Of the best weights."""
        assert self.best is not None
        return self.best

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            *(self.settings, self.fingerprint, self.weights.description(), list(self.history)),
            *(self.metrics, self.trainer.snapshot()),
        )

    def _model(
        self, settings: Settings, earlier: Checkpoint | None, tell: Callable[[str], None]
    ) -> DetectionModel:
        names = self.dataset.names
        if earlier is None:
            with seeded(settings.seed):
                return initial_model(settings, names, len(self.dataset.bands), tell)
        weights = earlier.averaged()
        if earlier.fingerprint != self.fingerprint:
            if weights.names != names or earlier.settings.data != settings.data:
                raise ValueError(
                    f"{settings.data} is not the data that this run was trained on. For other "
                    "data, start a new run from its weights."
                )
            tell(f"The images or labels in {settings.data} have changed since the run began.")
        return weights.model

    def _scaling(self, settings: Settings) -> Scaling:
        bands, deep = self.dataset.bands, [sample for sample in self.train if sample.deep]
        if limits := limits_named(settings.value_range):
            return for_deep_values([limits] * len(bands))
        chosen = deep[:: 1 + len(deep) // IMAGES_FOR_SCALING]
        return scaling_of(Choice(open_source(sample.image, bands), bands) for sample in chosen)

    def _decided(self, settings: Settings, model: DetectionModel) -> Settings:
        built, data = model.architecture, self.dataset
        return replace(
            settings,
            format=data.format,
            bands=settings.bands or text_of(data.bands),
            model=built.name,
            imgsz=model.training_size(settings.imgsz),
            **{key: getattr(built, key) for key in OPTIONS},
        )


def _usual_batch(images: int, processes: int) -> int:
    """A multiple of the processes, so that none repeats an image."""
    batch = min(max(images // UPDATES_AN_EPOCH, BATCHES[0]), BATCHES[1])
    return batch + -batch % processes


def _check_processes(settings: Settings, device: torch.device, processes: Processes) -> None:
    if settings.batch and settings.batch < processes.count:
        raise ValueError(
            f"{processes.count} processes cannot share a batch of {settings.batch}. Raise --batch."
        )
    if settings.sync_bn and processes.count > 1 and device.type != "cuda":
        raise ValueError("torch's SyncBatchNorm runs only on GPUs. Leave out --sync-bn.")
