"""A detector as standard ONNX, checked in ONNX Runtime before it is kept."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from rsfast.data.resizing import PADDING
from rsfast.files import StrPath, write_atomically
from rsfast.inference.detector import Detector
from rsfast.inference.folding import for_inference
from rsfast.models.detector import SIZE_STEP
from rsfast.ops import use_backend

OPSET, INPUT, OUTPUT = 17, "images", "output0"
# Of scores, and of boxes as a share of the image. A net that magnifies rounding gets more room.
TOLERANCE, TIMES_OUR_OWN = 2e-4, 20


def export(detector: Detector, out: StrPath) -> float:
    """Write a float32 ONNX model with free batch, height and width, and the model's own output.

    Returns the largest difference from PyTorch's scores that its check found.
    """
    try:
        import onnx
        import onnxruntime
    except ImportError as error:
        raise ModuleNotFoundError(
            f'Export needs the onnx extra ({error}). Install it with `pip install ".[onnx]"`.'
        ) from None
    if (path := Path(out)).suffix.lower() != ".onnx":
        raise ValueError(f"{path} must end in .onnx.")
    model, side = detector.model, detector.model.LEAST_SIDE + 4 * SIZE_STEP
    folded, bands = for_inference(model).cpu(), len(detector.bands)
    axes = {INPUT: {0: "batch", 2: "height", 3: "width"}, OUTPUT: {0: "batch", 2: "anchors"}}
    with warnings.catch_warnings(), use_backend("reference"):
        warnings.simplefilter("ignore")  # the tracer's, on checks of shapes
        torch.onnx.export(
            *(
                folded.model,
                (torch.zeros(2, bands, side, side + SIZE_STEP),),
                traced := io.BytesIO(),
            ),  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    proto = onnx.load_from_string(traced.getvalue())
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4 + len(detector.names)
    onnx.helper.set_model_props(proto, {k: json.dumps(v) for k, v in _metadata(detector).items()})
    onnx.checker.check_model(content := proto.SerializeToString())
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    shapes = [(1, bands, side + SIZE_STEP, side - SIZE_STEP), (3, bands, side - 101, side - 77)]
    difference = max(_check(session, detector, folded, shape) for shape in shapes)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return difference


def _metadata(detector: Detector) -> dict[str, Any]:
    stored, model = detector.weights.description(), detector.model
    return {
        "model": model.architecture.name,
        **{
            key: stored[key]
            for key in ("names", "imgsz", "bands", "scaling", "scale", "fits_up_to")
        },
        "preprocessing": {
            "layout": "float32 (batch, bands, height, width)",
            "values": "8-bit values / 255. Deeper ones: (value - low) / (high - low) "
            "by scaling, within 0..1",
            "resize": "the long side to imgsz, bilinear with antialiasing. "
            "Beyond fits_up_to, by scale, in tiles",
            "pad": "below and to the right, to least_side plus a multiple of pad_step",
            "pad_value": PADDING / 255,
            "pad_step": SIZE_STEP,
            "least_side": model.LEAST_SIDE,
        },
        "output": "(batch, 4 + classes, anchors): cx, cy, w, h in pixels, then the scores",
        "nms_iou": model.NMS_IOU,
    }


@torch.no_grad()
def _check(
    session: Any, detector: Detector, folded: torch.nn.Module, shape: tuple[int, ...]
) -> float:
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    expected = detector.model(images.to(detector.device)).cpu()
    found = torch.from_numpy(session.run(None, {INPUT: images.numpy()})[0])
    if found.shape != expected.shape:
        raise ValueError(f"ONNX Runtime gave {tuple(found.shape)} for {tuple(expected.shape)}.")
    unit = torch.cat([expected[:, :4].abs() + max(shape[2:]), torch.ones_like(expected[:, 4:])], 1)
    theirs, ours = (((y - expected) / unit).abs().max().item() for y in (found, folded(images)))
    if not theirs <= max(TOLERANCE, TIMES_OUR_OWN * ours):
        raise ValueError(f"ONNX Runtime's results differ by {theirs:.2g}, so nothing was written.")
    return (found - expected)[:, 4:].abs().max().item()
