"""What ComfyUI loads."""

from __future__ import annotations

import logging
from pathlib import Path

from comfy_api.latest import ComfyExtension, io

from . import branch_tracking, default_patches, host_patches, raylight_reset, sage_requests
from .compare import AttentionPatchCompare
from .loader import AttentionPatchLoader
from .patch import AttentionPatch
from .raylight import AttentionPatchRaylight
from .report import AttentionPatchReport
from .reporting import routes
from .sweep.node import AttentionPatchSweep, SweepMeasure, SweepModel


class AttentionPatchExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        # Not in on_load, which ComfyUI 0.3.64 never calls.
        with host_patches.guarded("Showing results on the nodes"):
            routes.add()
        with host_patches.guarded("The default mode"):
            default_patches.install()
        with host_patches.guarded("Exact attention for workflows that do not ask for Sage"):
            sage_requests.install()
        with host_patches.guarded("Ending a patch in raylight's workers"):
            raylight_reset.install()
        branch_tracking.install()
        # aiohttp quotes the prefix of a static route, and compares it with the unquoted path.
        if " " in (folder := Path(__file__).parents[1].name) or not folder.isascii():
            logging.getLogger("attention_patch").warning(
                "Attention Patch: rename its folder %r to ASCII without spaces, or ComfyUI cannot serve the nodes'"
                " panels and the templates.",
                folder,
            )
        return [
            AttentionPatch,
            AttentionPatchLoader,
            AttentionPatchReport,
            AttentionPatchCompare,
            AttentionPatchRaylight,
            AttentionPatchSweep,
            SweepModel,
            SweepMeasure,
        ]
