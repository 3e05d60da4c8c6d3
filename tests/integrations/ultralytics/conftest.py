from importlib import import_module

import pytest


@pytest.fixture
def fused_yolo(ultralytics):
    return import_module("rsfast.integrations.ultralytics").YOLO


@pytest.fixture
def settings(yolo_data, tmp_path):
    """Of a short run."""
    small = {"epochs": 1, "imgsz": 64, "batch": 8, "device": "cpu", "plots": False}
    return {"data": str(yolo_data), "project": str(tmp_path), **small}
