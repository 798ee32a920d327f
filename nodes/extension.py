"""What ComfyUI loads."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from . import status
from .loader import AttentionPatchLoader
from .patch import AttentionPatch


class AttentionPatchExtension(ComfyExtension):
    async def on_load(self) -> None:
        status.add_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AttentionPatch, AttentionPatchLoader]
