"""torchvision's SSD loss with its matching, as the tests' oracle and the benchmarks' peer."""

import torch
from torch import nn

from rsfast.diagnostics.cases import MultiboxLoss


class TorchvisionLoss(MultiboxLoss):
    """The loss of its SSD300, which is built without weights and never called."""

    def __init__(self, targets, priors, batch):
        from torchvision.models.detection import ssd

        super().__init__(targets, priors, 0.0, 3)
        self.batch, self.cached = batch, None
        self.detector = [ssd.SSD(_Backbone(), ssd.DefaultBoxGenerator([[2]]), (300, 300), 2)]

    def labelled(self):
        """In its format. A data loader would do this, so it is done only once."""
        if self.cached is None:
            images = [self.targets[self.targets[:, 0] == i] for i in range(self.batch)]
            self.cached = [{"boxes": t[:, 2:], "labels": t[:, 1].long() + 1} for t in images]
        return self.cached

    def matches(self):
        from torchvision.ops import box_iou

        matcher = self.detector[0].proposal_matcher
        return [matcher(box_iou(image["boxes"], self.priors)) for image in self.labelled()]

    def forward(self, offsets, class_logits):
        outputs = {"bbox_regression": offsets, "cls_logits": class_logits}
        priors = [self.priors] * self.batch
        losses = self.detector[0].compute_loss(self.labelled(), outputs, priors, self.matches())
        return torch.stack([losses["bbox_regression"], losses["classification"]])


class _Backbone(nn.Module):
    out_channels = (1,)
