"""What the two papers print for each model. RS-FeatFuseNet's are on DIOR, and FESSD's on SD-RSI."""

from typing import NamedTuple


class Printed(NamedTuple):
    gflops: float | None
    map50: float | None


PAPERS = {
    # Tables 9, 10 and 13 of RS-FeatFuseNet.
    "rs-featfusenet": Printed(8.7, 89.1),
    "yolov8n": Printed(8.1, 88.0),
    "yolov8n-esha": Printed(8.3, 88.7),
    "yolov8n-pfem": Printed(8.5, 88.4),
    "yolov8n-esha-pfem": Printed(8.7, 88.8),
    "yolov5n": Printed(7.1, 82.5),
    "yolov5n-esha": Printed(7.8, 87.4),
    "yolov5n-pfem": Printed(8.1, 85.4),
    "yolov3-tiny": Printed(18.9, 76.2),
    "yolov3-tiny-esha": Printed(19.1, 79.6),
    "yolov3-tiny-pfem": Printed(19.6, 76.9),
    "ghostnet": Printed(5.2, 83.8),
    "ghostnet-esha": Printed(10.6, 86.6),
    "ghostnet-pfem": Printed(6.8, 85.0),
    "mobilenetv3": Printed(5.7, 79.9),
    "mobilenetv3-esha": Printed(5.9, 80.1),
    "mobilenetv3-pfem": Printed(6.2, 81.4),
    # Tables 3 and 5 of FESSD.
    "fessd": Printed(None, 81.9),
    "ssd": Printed(None, 77.1),
    "ssd-sfe": Printed(None, 79.8),
    "ssd-dfe": Printed(None, 77.8),
    "ssd-sfe-dfe": Printed(None, 83.0),
}
