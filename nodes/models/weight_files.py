"""Reads a file of weights without running any code in it, and says what is wrong with a broken one.

The errors here leave out the file's name, which the loader adds.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import comfy.utils
import torch
from torch import Tensor

SAFETENSORS = (".safetensors", ".sft")
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
TORCH_MAGIC = (b"PK\x03\x04", b"\x80")
"""Of torch's zip format, and of its older bare pickle."""
WEIGHTS_ENTRIES = ("state_dict", "model_state_dict", "model", "module", "net", "generator")
"""Where training scripts put the weights, in order of preference."""
PROBE_BYTES = 4096
ZERO_MODULES = 3
"""A model may have a module of zeros, such as an attention that it does not use, but not this many side by side."""
ROW_SLACK = 16
"""The last bytes of a row may be zeros by chance."""
AGAIN = "Download it again."
OTHER_CONTENTS = (
    (rb"\Z", f"it is empty, as a download that was truncated at its start is. {AGAIN}"),
    (rb"\0{16}", f"it starts with zeros, as an unfinished download does. {AGAIN}"),
    (rb"version https://git-lfs", "it is a Git LFS pointer, not the weights. Download the file itself."),
    (rb"(?i)\W*<(!doctype|html|\?xml)", "it is a web page (HTML), not the weights. Use the page's download link."),
    (rb"GGUF", "it is a GGUF file, which needs a GGUF loader."),
    (rb"[\s -~]{9,}\Z", f"it holds text, such as a server's error message, and no weights. {AGAIN}"),
)
"""What is often found under a model's name, by how it starts."""

EntryPath = tuple[str, ...]
"""The keys that lead to a dict within a checkpoint."""


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str] | None]:
    """The weights, and the metadata that only safetensors files have."""
    with path.open("rb") as file:
        start = file.read(64)
    for pattern, cause in OTHER_CONTENTS:
        if re.match(pattern, start):
            raise ValueError(cause)
    if path.suffix.lower() in SAFETENSORS:
        if start.startswith(TORCH_MAGIC[0]):
            raise ValueError("it is a zip archive, as torch's own files are. If it is one of those, rename it to .pth.")
        _check_size(path)
        _check_zeros(path)
        return comfy.utils.load_torch_file(str(path), return_metadata=True)
    if start[LENGTH_BYTES:].startswith(b'{"'):
        raise ValueError("it is a safetensors file. Rename it to .safetensors.")
    if not start.startswith(TORCH_MAGIC):
        raise ValueError(f"it is not a file that torch saved, or it is damaged or truncated. {AGAIN}")
    return _find_weights(_unpickle(path)), None


def names_as_text(path: Path) -> str:
    """Enough to search for a weight's name, without reading the weights. A torch file lists them in its pickle."""
    if path.suffix.lower() in SAFETENSORS:
        return " ".join(_read_header(path)[0])
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return " ".join(archive.read(x).decode("latin-1") for x in archive.namelist() if x.endswith("/data.pkl"))
    return ""


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's entry for each tensor, and how many bytes follow them."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, so it is damaged or not a safetensors file. {AGAIN}")
        if (data_bytes := path.stat().st_size - LENGTH_BYTES - length) < 0:
            raise ValueError(f"it is truncated, and ends within its header. {AGAIN}")
        try:
            entries = dict(json.loads(file.read(length)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"its header is damaged, or it is not a safetensors file. {AGAIN}") from error
    entries.pop("__metadata__", None)
    return entries, data_bytes


def _check_size(path: Path) -> None:
    """safetensors does not say what is cut off, and ComfyUI's own reader does not check."""
    entries, data_bytes = _read_header(path)
    last_end = 0
    for end, key in sorted((_end_of(key, entry), key) for key, entry in entries.items()):
        if end > data_bytes:
            raise ValueError(f"it is truncated, and ends within {key}. {AGAIN}")
        last_end = end
    if last_end < data_bytes:
        raise ValueError(
            f"it has {data_bytes - last_end:,} trailing bytes after its last weight, as a download that was resumed"
            f" wrongly does. {AGAIN}"
        )


def _check_zeros(path: Path) -> None:
    """A download may reserve the whole file and fill only a part. Reading all of it would double the time to load."""
    entries, data_bytes = _read_header(path)
    offset = path.stat().st_size - data_bytes
    matrices = sorted(
        (offset + entry["data_offsets"][0], offset + entry["data_offsets"][1], entry["shape"][0], key)
        for key, entry in entries.items()
        # A linear branch starts its training as zeros.
        if key.endswith("weight") and len(entry["shape"]) > 1 and all(entry["shape"]) and "proj_l" not in key
    )
    with path.open("rb") as file:

        def ends_in_zeros(matrix: tuple[int, int, int, str]) -> bool:
            start = max(matrix[0], matrix[1] - PROBE_BYTES)
            return _start_of_zeros(file, start, matrix[1]) == start

        runs = (list(run) for is_zero, run in itertools.groupby(matrices, ends_in_zeros) if is_zero)
        broken = [run[0][3] for run in runs if len({key.rsplit(".", 2)[0] for *_, key in run}) >= ZERO_MODULES]
        tail = 0 if broken else _start_of_zeros(file, offset, offset + data_bytes)
    for start, stop, rows, key in matrices:
        row = max((stop - start) // rows, 1)
        # Padding is whole rows, or the end of each.
        if start < tail < stop - row and (stop - tail) % row > ROW_SLACK:
            broken.append(key)
    if broken:
        raise ValueError(
            f"it holds zeros in place of weights, from {broken[0]} on, as an unfinished download does. {AGAIN}"
        )


def _start_of_zeros(file: BinaryIO, start: int, stop: int) -> int:
    """Of those that end at `stop`."""
    while stop > start:
        at = file.seek(max(start, stop - PROBE_BYTES))
        if kept := file.read(stop - at).rstrip(b"\0"):
            return at + len(kept)
        stop = at
    return start


def _end_of(key: str, entry: Any) -> int:
    match entry:
        case {"dtype": str(), "shape": list(), "data_offsets": [int(), int(end)]}:
            return end
    raise ValueError(f"its header's entry for {key} is damaged. {AGAIN}")


def _unpickle(path: Path) -> Any:
    try:
        # Not through ComfyUI, whose older releases may run a pickle's code.
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # torch's own message advises running the code.
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise ValueError(
                f"it holds code ({code[1]}) as well as weights, which is never run. Use a .safetensors version of it."
            ) from error
        raise ValueError("it is damaged, or holds code as well as weights, which is never run.") from error
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"it is damaged or truncated. {AGAIN} ({type(error).__name__}: {error})") from error


def _find_weights(stored: Any) -> dict[str, Tensor]:
    """A training checkpoint has them beside its epoch, its optimizer and the like."""
    if not isinstance(stored, dict):
        raise ValueError(f"it holds a {type(stored).__name__}, not a model's weights.")
    found = {path: weights for path, weights in _tensor_dicts(stored, ()) if weights}
    at_top = len(found.get((), ()))
    usual = [path for path in found if set(path) <= set(WEIGHTS_ENTRIES) and len(found[path]) > at_top]
    if usual:
        return found[min(usual, key=lambda path: WEIGHTS_ENTRIES.index(path[0]))]
    most = max(map(len, found.values()), default=0)
    if at_top == most:
        return found.get((), {})
    largest = [path for path in found if len(found[path]) == most]
    if len(largest) > 1:
        names = ", ".join(".".join(path) for path in largest)
        raise ValueError(f"it holds several models ({names}). Save the one that you want by itself.")
    return found[largest[0]]


def _tensor_dicts(stored: dict[Any, Any], path: EntryPath) -> Iterator[tuple[EntryPath, dict[str, Tensor]]]:
    entries = {name: entry for name, entry in stored.items() if isinstance(name, str)}
    yield path, {name: x for name, x in entries.items() if isinstance(x, Tensor)}
    for name, entry in entries.items():
        if isinstance(entry, dict):
            yield from _tensor_dicts(entry, (*path, name))
