QUICK = {"epochs": 1, "imgsz": 64, "batch": 8, "device": "cpu", "progress": False}
