"""Training in Ultralytics, with rsfast's kernels. Ultralytics is AGPL software."""

try:
    from rsfast.integrations.ultralytics.yolo import YOLO
except ModuleNotFoundError as error:
    if error.name == "ultralytics":
        error.add_note('Install it with `pip install "rsfast[ultralytics]"`. It is under the AGPL.')
    raise

from rsfast.integrations.ultralytics.trainers import DetectionTrainer

__all__ = ["YOLO", "DetectionTrainer"]
