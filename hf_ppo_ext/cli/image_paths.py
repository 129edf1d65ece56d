"""Finding the image files that the cells of a prompt file name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.messages import from_json, plain_chat
from ..data.parts import as_images, image_cells, images_in, with_images
from ..utils.pictures import is_url
from ..utils.text import quote

PATH_SEPARATORS = re.compile(r"[,;|\n]")


def _beside(source: Any, folder: Path) -> Any:
    """Resolve an image's relative path in the folder of its table, unless only the working directory has the file."""
    if isinstance(source, dict) and not source.get("bytes"):  # as `datasets` writes an image to Parquet
        source = source.get("path") or source
    if not isinstance(source, str) or is_url(source) or source.startswith("data:"):
        return source
    own, source = os.path.join(folder, os.path.expanduser(source.strip())), source.strip()
    return source if os.path.isfile(source) and not os.path.isfile(own) else own


def _image_paths(cell: Any, folder: Path) -> Any:
    """Read a cell of images. A text may list several paths, as JSON or with commas, semicolons or bars between them."""
    cell = from_json(cell, "a cell has image paths")
    is_path = isinstance(cell, str) and not is_url(cell) and not cell.startswith("data:")
    if is_path and PATH_SEPARATORS.search(cell) and not os.path.isfile(_beside(cell, folder)):
        cell = PATH_SEPARATORS.split(cell)
    paths = [_beside(each, folder) for each in as_images(cell)]
    return paths if isinstance(cell, list) else next(iter(paths), None)


def with_image_paths(row: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the row's cells that hold images, with their paths resolved. An `images` cell is always a list."""
    cells = {name: _image_paths(cell, folder) for name, cell in image_cells(row).items()}
    cells |= {name: as_images(cell) for name, cell in cells.items() if name.strip().lower() == "images"}
    if isinstance(row.get("prompt"), list) and images_in(row["prompt"]):
        chat = plain_chat(row["prompt"], f"the prompt {quote(row['prompt'])}")
        cells["prompt"] = with_images(chat, lambda source: _beside(source, folder))
    return cells
