"""The detectors' names, and what each stands for."""

from dataclasses import dataclass

HOSTS = ("yolov8n", "yolov5n", "yolov3-tiny", "ghostnet", "mobilenetv3")
YOLO_MODULES, SSD_MODULES = ("esha", "pfem"), ("sfe", "dfe", "sam", "fpam")
# The rows of the papers' tables. SSD's modules may also be combined in any other way.
MODEL_NAMES = (
    *("rs-featfusenet", "rs-featfusenet-s", "rs-featfusenet-p2"),
    *(host + added for host in HOSTS for added in ("", "-esha", "-pfem", "-esha-pfem")),
    *("fessd", "ssd", "ssd-sfe", "ssd-dfe", "ssd-sfe-dfe", "ssd-sam", "ssd-fpam"),
)
_OWN_HOSTS = {
    "rs-featfusenet": "yolov8n",
    "rs-featfusenet-s": "yolov8s",
    "rs-featfusenet-p2": "yolov8n-p2",
}


@dataclass(frozen=True)
class Architecture:
    """The arguments of `create_model`, with its defaults filled in. A weights file stores them."""

    name: str
    num_classes: int
    in_channels: int
    esha_residual: bool
    backbone: str | None  # of SSD
    box_loss: str | None  # of YOLO
    gamma: float
    focus: str

    @property
    def variant(self) -> "Variant":
        return variant_of(self.name)


@dataclass(frozen=True)
class Variant:
    host: str
    modules: frozenset[str]
    focal: bool = False  # whether its paper's focal loss is the default


def variant_of(name: str) -> Variant:
    if name in _OWN_HOSTS:
        return Variant(_OWN_HOSTS[name], frozenset(YOLO_MODULES), focal=True)
    for host in HOSTS:
        if (added := _suffixes(name, host, "-", YOLO_MODULES)) is not None:
            return Variant(host, added)
    if (added := _suffixes(name, "ssd", "-", SSD_MODULES)) is not None:
        return Variant("ssd", added)
    if (dropped := _suffixes(name, "fessd", "-no-", SSD_MODULES)) is not None:
        return Variant("ssd", frozenset(SSD_MODULES) - dropped, focal=True)
    raise ValueError(
        f"There is no model {name!r}. The models are {', '.join(_OWN_HOSTS)}; "
        f"{', '.join(HOSTS)}, each with any of -esha and -pfem; "
        "ssd with any of -sfe, -dfe, -sam and -fpam; and fessd with any of -no-sfe and so on."
    )


def _suffixes(name: str, stem: str, link: str, known: tuple[str, ...]) -> frozenset[str] | None:
    """None, unless the name is the stem and then known suffixes, each once and after a link."""
    if not isinstance(name, str) or not name.startswith(stem):
        return None
    rest, *suffixes = name.removeprefix(stem).split(link)
    found = frozenset(suffixes).intersection(known)
    return found if not rest and len(found) == len(suffixes) else None
