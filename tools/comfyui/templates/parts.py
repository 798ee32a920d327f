"""The prompts, nodes and advice that several templates share."""

from __future__ import annotations

from typing import Any

from .graph import Node

BOAT = "A red paper boat drifts down a rainy street while the camera follows it at water level."
BOAT_WITH_SOUND = f"{BOAT} Rain patters on the water and a gutter gurgles."
COMES_TO_LIFE = "The scene comes to life while the camera moves slowly closer."
COMES_TO_LIFE_WITH_SOUND = f"{COMES_TO_LIFE} A light wind blows and birds sing in the distance."

TRY_SLA = (
    "**Attention Patch** starts in mode `auto`, which computes in 8 bits and skips nothing. `sla` is faster, and"
    " changes the video more. `dense` is exact. The seed is fixed, so you can compare them."
    " **Attention Report** shows what really ran."
)
TRY_FORECAST = (
    f"{TRY_SLA}\n\n`forecast` is off. At 0.5 the patch forecasts some of the steps from the others, so the model runs"
    " less often. Higher is faster, and changes the video more. It works in every mode."
)


def prompt(id: int, clip: Node, text: str) -> Node:
    return Node(id, "CLIPTextEncode", "Prompt", clip=clip, text=text)


def negative_prompt(id: int, clip: Node, text: str) -> Node:
    return Node(id, "CLIPTextEncode", "Negative prompt", clip=clip, text=text)


def first_frame(id: int) -> Node:
    """Every ComfyUI comes with this picture."""
    return Node(id, "LoadImage", "First frame", image="example.png")


def save_video(id: int, **inputs: Any) -> list[Node]:
    """Takes this id and the next."""
    video = Node(id, "CreateVideo", **inputs)
    return [video, Node(id + 1, "SaveVideo", video=video, filename_prefix="video/attention_patch", codec="auto")]
