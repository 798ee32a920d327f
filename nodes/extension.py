"""What ComfyUI loads."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .compare import AttentionPatchCompare
from .loader import AttentionPatchLoader
from .patch import AttentionPatch
from .report import AttentionPatchReport
from .reporting import status


class AttentionPatchExtension(ComfyExtension):
    async def on_load(self) -> None:
        status.add_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AttentionPatch, AttentionPatchLoader, AttentionPatchReport, AttentionPatchCompare]
