"""Reads workflows, ours and ComfyUI's own."""

import itertools
import json
import math
from typing import NamedTuple


class Model(NamedTuple):
    name: str
    directory: str
    url: str


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    def overlaps(self, other):
        across = self.x < other.x + other.width and other.x < self.x + self.width
        down = self.y < other.y + other.height and other.y < self.y + self.height
        return across and down

    def holds(self, other):
        across = self.x <= other.x and other.x + other.width <= self.x + self.width
        down = self.y <= other.y and other.y + other.height <= self.y + self.height
        return across and down


def nodes_of(workflow):
    """With those inside subgraphs."""
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    return [node for graph in graphs for node in graph.get("nodes", [])]


def models_of(workflow):
    models = (model for node in nodes_of(workflow) for model in node.get("properties", {}).get("models", []))
    return {Model(model["name"], model["directory"], model["url"].removesuffix("?download=true")) for model in models}


def overlapping(rectangles):
    """The pairs of keys whose rectangles overlap."""
    return [(a, b) for a, b in itertools.combinations(rectangles, 2) if rectangles[a].overlaps(rectangles[b])]


def recipe(prompt):
    """What makes the video that a prompt in API form saves, as a tree without node ids and without the pack's nodes."""

    def made(value):
        if not isinstance(value, list):
            # A widget's steps leave values such as 5.000000000000001.
            return round(value, 9) if isinstance(value, float) else value
        node = prompt[value[0]]
        return _output(node["class_type"], value[1], {name: made(each) for name, each in node["inputs"].items()})

    (save,) = (node for node in prompt.values() if node["class_type"] == "SaveVideo")
    return made(save["inputs"]["video"])


def _output(kind, slot, inputs):
    """Works out the nodes that only pass or compute a value, and gives one form to those that do the same work."""
    match kind, inputs:
        case "AttentionPatch", {"model": model}:
            return model
        case "AttentionPatchReport", {"samples": samples}:
            return samples
        case "AttentionPatchSweep", {"images": images}:
            # As when Apply has bypassed it.
            return images
        case _, {"value": value} if kind.startswith("Primitive"):
            return value
        case "ComfySwitchNode", {"switch": switch}:
            return inputs["on_true" if switch else "on_false"]
        case "ComfyMathExpression", {"expression": expression}:
            # It comes with ComfyUI, but not with the oldest.
            from simpleeval import simple_eval

            names = {name.removeprefix("values."): value for name, value in inputs.items()}
            value = simple_eval(expression, names=names, functions={"floor": math.floor, "max": max, "round": round})
            return (float(value), int(value))[slot]
        case "ResolutionSelector", {"aspect_ratio": ratio, "megapixels": megapixels, "multiple": multiple}:
            sides = [int(side) for side in ratio.split()[0].split(":")]
            return round(sides[slot] * math.sqrt(megapixels * 2**20 / math.prod(sides)) / multiple) * multiple
        case "GetImageSize", {"image": image}:
            return _size(image)[slot]
        case "ManualSigmas", {"sigmas": sigmas}:
            return json.loads(f"[{sigmas}]")
        case "LTXVCropGuides", _:
            # No template adds a guide.
            return inputs[("positive", "negative", "latent")[slot]]
        case "ModelSamplingSD3", {"shift": 7, "model": {"unet_name": name}} if name.startswith("hunyuan_video"):
            # The model's own shift.
            return inputs["model"]
        case "MiniMaxH3ImageToVideo", {"first_frame": {"kind": "LoadImage"} as image}:
            # It stretches the picture in this way.
            scaling = {"image": image, "upscale_method": "lanczos", "crop": "disabled"}
            size = {"width": inputs["width"], "height": inputs["height"]}
            inputs["first_frame"] = _output("ImageScale", 0, scaling | size)
        case "ResizeImageMaskNode", {"input": image, "scale_method": method}:
            options = {name.removeprefix("resize_type."): value for name, value in inputs.items() if "." in name}
            if "longer_size" in options:
                kind, options = "ImageScaleToMaxDimension", {"largest_size": options["longer_size"]}
            else:
                kind = "ImageScale"
            inputs = options | {"image": image, "upscale_method": method}
        case "SamplerCustomAdvanced", {"guider": {"kind": "BasicGuider"} as guider, "sigmas": sigmas}:
            assert sigmas["model"] == guider["model"]
            kind = "KSampler"
            inputs = {
                **{name: sigmas[name] for name in ("model", "scheduler", "steps", "denoise")},
                **dict.fromkeys(("positive", "negative"), guider["conditioning"]),
                "cfg": 1,
                "seed": inputs["noise"]["noise_seed"],
                "sampler_name": inputs["sampler"]["sampler_name"],
                "latent_image": inputs["latent_image"],
            }
    return {"kind": kind, "slot": slot, **inputs}


def _size(image):
    if image["kind"] == "ImageScaleBy":
        return [round(side * image["scale_by"]) for side in _size(image["image"])]
    return [image.get("width"), image.get("height")]


def differences(ours, theirs):
    """Between two recipes, each as the kind of node, its input, our value and theirs."""
    found = set()
    for name in ours.keys() | theirs.keys():
        values = ours.get(name), theirs.get(name)
        kinds = [value["kind"] if isinstance(value, dict) else None for value in values]
        if kinds[0] and kinds[0] == kinds[1]:
            found |= differences(*values)
        elif values[0] != values[1]:
            found.add((ours["kind"], name, *(kind or str(value) for kind, value in zip(kinds, values, strict=True))))
    return found
