"""The H3 and LTX templates, through to a saved video, with tiny models in the place of their loaders."""

import av
import pytest
import torch
from host import BACKEND, api_form, needs, store
from PIL import Image

pytestmark = pytest.mark.xdist_group("workflows")
MODEL, CLIP, VIDEO_VAE, AUDIO_VAE = ["model", 0], ["codecs", 0], ["codecs", 1], ["codecs", 2]
BLOCKS = 3
COLOUR = (200, 40, 90)


@pytest.fixture(autouse=True)
def newer_host(comfyui):
    needs(comfyui, "0.30.0")


def only(nodes, kind):
    (key,) = [key for key, node in nodes.items() if node["class_type"] == kind]
    return key


def with_tiny_models(name, family, loaders):
    """`loaders` says, by a loader's id, what takes the place of each of its outputs."""
    nodes = {key: node for key, node in api_form(name).items() if key not in loaders}
    for inputs in (node["inputs"] for node in nodes.values()):
        for input_name, value in inputs.items():
            if isinstance(value, list) and value[0] in loaders:
                inputs[input_name] = loaders[value[0]][value[1]]
    nodes[only(nodes, "AttentionPatch")]["inputs"] |= {"mode": "sla", "strict": True}
    model = {"family": family, "seed": 0, "text": 19, "referring": False, "subclass": False}
    nodes["model"] = {"class_type": "TinyModel", "inputs": model}
    nodes["codecs"] = {"class_type": "TinyCodecs", "inputs": {"family": family}}
    return nodes


def with_picture(comfyui, nodes, colour, **size):
    # Of another shape than the video's.
    Image.new("RGB", (300, 400), colour).save(comfyui.base / "input" / "portrait.png")
    nodes[only(nodes, "LoadImage")]["inputs"]["image"] = "portrait.png"
    nodes[only(nodes, "ImageScale")]["inputs"] |= size
    return nodes


def run_to_a_video(comfyui, nodes, steps):
    """Returns the frames. The report must cover every step."""
    outputs = comfyui.run(nodes)
    (report,) = outputs[only(nodes, "AttentionPatchReport")]["attention_report"]
    assert sum(row["calls"] for row in report["kernels"] if row["kernel"] == f"sla on {BACKEND}") == steps * BLOCKS
    return saved_frames(comfyui, outputs[only(nodes, "SaveVideo")])


def saved_frames(comfyui, output):
    """The sound must be as long as the picture."""
    (file,) = output["images"]
    with av.open(comfyui.base / "output" / file["subfolder"] / file["filename"]) as video:
        picture, sound = (float(stream.duration * stream.time_base) for stream in video.streams)
        assert sound == pytest.approx(picture, abs=0.1)
        return [frame.to_image() for frame in video.decode(video=0)]


def tiny_h3(name):
    nodes = with_tiny_models(name, "h3", {"1": [MODEL], "3": [VIDEO_VAE], "4": [CLIP], "9": [AUDIO_VAE]})
    nodes[only(nodes, "MiniMaxH3ImageToVideo")]["inputs"]["length"] = 22
    nodes[only(nodes, "KSampler")]["inputs"]["steps"] = 2
    return nodes


def test_h3(comfyui):
    nodes = tiny_h3("minimax_h3_image_to_video")
    frames = run_to_a_video(comfyui, with_picture(comfyui, nodes, COLOUR, width=384, height=320), steps=2)
    assert (len(frames), frames[0].size) == (22, (384, 320))
    assert run_to_a_video(comfyui, with_picture(comfyui, nodes, "white"), steps=2)[0].tobytes() != frames[0].tobytes()


def test_h3_sweep(comfyui):
    nodes = tiny_h3("minimax_h3_sweep")
    nodes[only(nodes, "MiniMaxH3ImageToVideo")]["inputs"] |= {"width": 384, "height": 320}
    nodes[only(nodes, "AttentionPatchSweep")]["inputs"]["settings"] = "mode=sla"
    outputs = comfyui.run(nodes)
    _, candidate = outputs[only(nodes, "AttentionPatchSweep")]["attention_sweep"][0]["rows"]
    assert candidate["psnr"] > 0 and candidate["audio_snr"] > 0
    frames = saved_frames(comfyui, outputs[only(nodes, "SaveVideo")])
    assert (len(frames), frames[0].size) == (22, (2 * 384, 320))


def tiny_ltx(comfyui, name, clip, audio_vae, upscaler):
    """Takes the ids of those loaders."""
    loaders = {"1": [MODEL, None, VIDEO_VAE], clip: [CLIP], audio_vae: [AUDIO_VAE], upscaler: [["upscaler", 0]]}
    nodes = with_tiny_models(name, "ltx-2", loaders)
    nodes["upscaler"] = {"class_type": "TinyUpscaler", "inputs": {}}
    key = "diffusion_model.transformer_blocks.0.attn1.to_v.lora_{}.weight"
    lora = {key.format("down"): torch.full((4, 64), 0.01), key.format("up"): torch.full((64, 4), 0.01)}
    nodes[only(nodes, "LoraLoaderModelOnly")]["inputs"]["lora_name"] = store(comfyui, "ltx.pt", lora, "loras").name
    nodes[only(nodes, "EmptyLTXVLatentVideo")]["inputs"]["length"] = 25
    nodes[only(nodes, "LTXVEmptyLatentAudio")]["inputs"]["frames_number"] = 25
    return nodes


def test_ltx2(comfyui):
    nodes = tiny_ltx(comfyui, "ltx2_text_to_video", clip="3", audio_vae="7", upscaler="23")
    nodes[only(nodes, "EmptyLTXVLatentVideo")]["inputs"] |= {"width": 256, "height": 192}
    nodes[only(nodes, "LTXVScheduler")]["inputs"]["steps"] = 2
    frames = run_to_a_video(comfyui, nodes, steps=2 + 3)
    assert (len(frames), frames[0].size) == (25, (512, 384))


def test_ltx23(comfyui):
    nodes = tiny_ltx(comfyui, "ltx23_image_to_video", clip="4", audio_vae="5", upscaler="6")
    frames = run_to_a_video(comfyui, with_picture(comfyui, nodes, COLOUR, width=512, height=384), steps=8 + 3)
    assert (len(frames), frames[0].size) == (25, (512, 384))
    assert frames[0].getpixel((256, 192)) == pytest.approx(COLOUR, abs=12)
    assert frames[-1].getpixel((256, 192)) != pytest.approx(COLOUR, abs=12)
