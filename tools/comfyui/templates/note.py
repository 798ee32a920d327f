"""The note that a template opens with."""

from __future__ import annotations

import itertools

from .graph import Template


def text(template: Template) -> str:
    paragraphs = [f"### {template.model}: {template.task.lower()}", template.advice]
    for directory, files in itertools.groupby(template.files, lambda file: file.directory):
        paragraphs.append(f"Download into `models/{directory}`:")
        paragraphs.append("\n".join(f"- [{file.name}]({file.url})" for file in files))
    paragraphs.append("ComfyUI accepts this template, but we have not run it on the real model.")
    # Nodes 2.0 draws code in pale blue, which is lost in the light theme.
    return "\n\n".join(paragraphs).replace("`", "**")
