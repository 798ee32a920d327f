"""Reads the text that ComfyUI's save nodes put into an image, a clip or a sound file."""

from __future__ import annotations

import re
import sys
from typing import BinaryIO

from .workflow import RunError

IMAGE = re.compile(rb"\x89PNG|RIFF....WEBP|\xff\xd8\xff|GIF8[79]a", re.DOTALL)
CONTAINERS = {
    "mp4": rb"....(ftyp|moov|mdat|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3",
}
"""By FFmpeg's name for it, how a file starts. Standard input has no suffix, and a download may have a wrong one."""


def is_media(start: bytes) -> bool:
    return bool(IMAGE.match(start) or _container(start))


def _container(start: bytes) -> str | None:
    kinds = (kind for kind, magic in CONTAINERS.items() if re.match(magic, start, re.DOTALL))
    return None if start[:16].lstrip().startswith(b"{") else next(kinds, None)


def read_tags(file: BinaryIO, name: str) -> dict[str, str] | None:
    """The keys are in lower case. None for a file of another kind."""
    start = file.read(16)
    file.seek(0)
    container = _container(start)
    try:
        if IMAGE.match(start):
            tags = _image_tags(file, name)
        elif container:
            tags = _container_tags(file, name, container)
        else:
            return None
    except ImportError:
        package = "av" if container else "Pillow"
        remedy = f"use ComfyUI's Python, or run {sys.executable} -m pip install {package}"
        raise RunError(f"reading {name} needs {package}: {remedy}") from None
    return {key.lower(): text for key, text in tags.items() if isinstance(key, str) and isinstance(text, str)}


def _image_tags(file: BinaryIO, name: str) -> dict[object, object]:
    from PIL import Image, PngImagePlugin

    try:
        with Image.open(file) as image:
            if "prompt" in image.info:
                return dict(image.info.items())
            tags: dict[object, object] = {}
            if isinstance(image, PngImagePlugin.PngImageFile):
                # Save Animated PNG writes chunks of its own after the last frame, so all frames must be read first.
                image.seek(image.n_frames - 1)
                image.load()
                for kind, content, *_ in image.private_chunks:
                    if kind == b"comf":
                        key, _, text = content.decode("latin-1").partition("\0")
                        tags[key] = text
            # Save Animated WEBP writes "prompt:{...}" as the camera's model, and the workflow as its make.
            for entry in image.getexif().values():
                key, _, text = str(entry).partition(":")
                tags[key] = text
            return tags | dict(image.info.items())
    except Image.UnidentifiedImageError:
        raise RunError(f"{name} is a damaged image: its header cannot be read") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise RunError(f"{name} is an image that cannot be read: {error}") from None


def _container_tags(file: BinaryIO, name: str, container_format: str) -> dict[object, object]:
    import av

    try:
        with av.open(file, "r", format=container_format, metadata_errors="replace") as container:
            # Ogg keeps its tags with the stream.
            owners = (*container.streams, container)
            return {key: text for owner in owners for key, text in owner.metadata.items()}
    except (av.FFmpegError, OSError) as error:
        raise RunError(f"{name} is damaged or cut short: {error.strerror}") from None
