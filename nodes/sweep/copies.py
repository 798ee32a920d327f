"""The part of a prompt that runs again for each render: its samplers, and all that lies between them and the sweep.

A candidate takes the place of the patch just before each sampler. So loaders, LoRAs, prompts and compiled models are
shared, on whichever side of the patch they are.
"""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import Any

from comfy_execution.graph import get_input_info
from comfy_execution.graph_utils import GraphBuilder

import nodes as comfy_nodes

from .. import default_patches
from ..reporting.prompt_graph import Prompt, is_link, upstream_in

Link = list[Any]
CANDIDATE = "AttentionPatchSweepModel"
SAMPLER_INPUTS = {"seed", "noise_seed", "steps", "sigmas"}
NO_PATCH = (
    "Attention Sweep found no Attention Patch on the way to its images. Add one between the model's loader and the"
    " sampler, or undo its bypass, or set the default mode."
)


class Copies:
    def __init__(self, prompt: Prompt, ends: Mapping[str, Link]) -> None:
        """`ends` are the sweep's inputs."""
        self._ends = ends
        self._nodes = nodes = {
            key: node for link in ends.values() for key, node in upstream_in(prompt, link[0]).items()
        }
        self.patches = {key: node for key, node in nodes.items() if node["class_type"] == default_patches.PATCH}
        if not self.patches:
            raise ValueError(NO_PATCH)
        self._samplers = {key: default_patches.sampled_models(node) for key, node in nodes.items()}
        sources = {key: {link[0] for link in _links(node).values()} for key, node in nodes.items()}
        patched = set(self.patches)
        self._copied: dict[str, None] = {}
        """In an order in which they can run."""
        for key in TopologicalSorter(sources).static_order():
            samples_patched = any(nodes[key]["inputs"][name][0] in patched for name in self._samplers[key])
            if samples_patched or not sources[key].isdisjoint(self._copied):
                self._copied[key] = None
            if not sources[key].isdisjoint(patched):
                patched.add(key)
        if ends["images"][0] not in self._copied:
            raise ValueError("Attention Sweep's images do not come from a sampler whose model has an Attention Patch.")

    def users_of(self, patch: str) -> list[tuple[str, str]]:
        """Each node's id, and the name of its input."""
        links = ((key, name, link) for key, node in self._nodes.items() for name, link in _links(node).items())
        return [(key, name) for key, name, link in links if link[0] == patch]

    def add_to(self, graph: GraphBuilder, render: object) -> dict[str, Link]:
        """Returns the copies of the ends, and under other names the frames that are made on the way to them."""

        def copy_of(link: Link) -> Link:
            link = self._past_savers(link)
            return [graph.prefix + link[0], link[1]] if link[0] in self._copied else link

        for key in self._copied:
            node = self._nodes[key]
            # Another output node would run even with nothing wired to it.
            if all(self._handed_on(key, slot) for slot in self._used_slots(key)):
                continue
            copy = graph.node(node["class_type"], key)
            copy.inputs = node["inputs"] | {name: copy_of(link) for name, link in _links(node).items()}
            copy.set_override_display_id(key)
            for name in self._samplers[key]:
                candidate = graph.node(CANDIDATE, f"{key}.{name}", model=copy.inputs[name], render=render)
                copy.inputs[name] = candidate.out(0)
        made = {f"frames_{number}": link for number, link in enumerate(self._sure_frames())}
        return {name: copy_of(link) for name, link in {**made, **self._ends}.items()}

    def _used_slots(self, key: str) -> set[int]:
        links = [*self._ends.values(), *(link for node in self._nodes.values() for link in _links(node).values())]
        return {link[1] for link in links if link[0] == key}

    def _past_savers(self, link: Link) -> Link:
        return self._past_savers(given) if (given := self._handed_on(*link)) else link

    def _handed_on(self, key: str, slot: int) -> Link | None:
        """The input that a node which saves or shows something hands on in this output. Its copy would save again."""
        node, kind = self._nodes[key], _kind(self._nodes[key])
        is_sampler = self._samplers[key] or SAMPLER_INPUTS & node["inputs"].keys()
        if key not in self._copied or is_sampler or not getattr(kind, "OUTPUT_NODE", False):
            return None
        wanted = str(kind.RETURN_TYPES[slot])
        given = {name: link for name, link in _links(node).items() if link[0] in self._copied}
        return next((link for name, link in given.items() if str(get_input_info(kind, name)[0]) == wanted), None)

    def _sure_frames(self) -> list[Link]:
        """Without those behind a switch, which a link would force to be made."""
        found, waiting = set(), list(self._ends.values())
        while waiting:
            key, slot = self._past_savers(waiting.pop())
            if key in self._copied and (key, slot) not in found:
                found.add((key, slot))
                node = self._nodes[key]
                options = {name: get_input_info(_kind(node), name)[2] for name in _links(node)}
                waiting += [node["inputs"][name] for name, x in options.items() if x is not None and not x.get("lazy")]
        return [[key, slot] for key, slot in sorted(found) if _kind(self._nodes[key]).RETURN_TYPES[slot] == "IMAGE"]


def _kind(node: dict[str, Any]) -> Any:
    return comfy_nodes.NODE_CLASS_MAPPINGS[node["class_type"]]


def _links(node: dict[str, Any]) -> dict[str, Link]:
    return {name: value for name, value in node["inputs"].items() if is_link(value)}
