"""What ComfyUI loads."""

from __future__ import annotations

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
