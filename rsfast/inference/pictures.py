"""Where the pictures of detections go."""

from pathlib import Path

from rsfast.bands import Bands
from rsfast.data.images import SUFFIXES, ImageSource, files_for, list_files
from rsfast.files import new_folder
from rsfast.inference.detector import Detections
from rsfast.inference.drawing import draw


def plan_pictures(
    source: Path, out: Path | None, command: str, bands: Bands
) -> list[tuple[Path, Path]]:
    """Each image in a file or folder, with its picture's path. No picture replaces an image."""
    if not source.exists():
        raise FileNotFoundError(f"There is no image or folder {source}.")
    files = list_files(source) if source.is_dir() else [source]
    # The two files of a pair are one scene.
    images = list(dict.fromkeys(files_for(path, bands)[0] for path in files))
    if not images:
        raise ValueError(f"{source} holds no images ({', '.join(SUFFIXES)}).")
    out = new_folder(Path("runs", command)) if out is None else out
    if out.is_dir() or not out.suffix:
        names = (p.name if p.suffix.lower() in SUFFIXES else f"{p.name}.png" for p in images)
        pictures = [out / name for name in names]
    elif out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{out} must be a folder, or end in one of {', '.join(SUFFIXES)}.")
    elif len(images) > 1:
        raise ValueError(f"{source} holds {len(images)} images, so {out} must be a folder.")
    else:
        pictures = [out]
    pairs = list(zip(images, pictures, strict=True))
    for image, picture in pairs:
        if picture.exists() and any(
            map(picture.samefile, filter(Path.exists, files_for(image, bands)))
        ):
            raise ValueError(f"The picture would replace {image}. Write it somewhere else.")
    return pairs


def save_picture(image: ImageSource, found: Detections, picture: Path) -> None:
    picture.parent.mkdir(parents=True, exist_ok=True)
    draw(image, found).save(picture)
