"""Where each model comes from. A test finds these links in ComfyUI's own templates, all but TurboWan's."""

from .graph import ModelFile

_WAN21 = "https://huggingface.co/Comfy-Org/Wan_2.1_ComfyUI_repackaged/resolve/main/split_files"
_WAN22 = "https://huggingface.co/Comfy-Org/Wan_2.2_ComfyUI_Repackaged/resolve/main/split_files"
_HUNYUAN = "https://huggingface.co/Comfy-Org/HunyuanVideo_repackaged/resolve/main/split_files"
_H3 = "https://huggingface.co/Comfy-Org/MiniMax-H3/resolve/main"
_LTX2 = "https://huggingface.co/Comfy-Org/ltx-2/resolve/main/split_files"
_LIGHTRICKS_LTX2 = "https://huggingface.co/Lightricks/LTX-2/resolve/main"
_LTX23 = "https://huggingface.co/Comfy-Org/ltx-2.3/resolve/main/split_files"


def _repackaged(root: str, directory: str, name: str) -> ModelFile:
    """From a repository that is laid out like ComfyUI's models folder."""
    return ModelFile(directory, f"{root}/{directory}/{name}.safetensors")


WAN21 = _repackaged(_WAN21, "diffusion_models", "wan2.1_t2v_1.3B_fp16")
WAN22_HIGH_NOISE = _repackaged(_WAN22, "diffusion_models", "wan2.2_i2v_high_noise_14B_fp8_scaled")
WAN22_LOW_NOISE = _repackaged(_WAN22, "diffusion_models", "wan2.2_i2v_low_noise_14B_fp8_scaled")
WAN_VAE = _repackaged(_WAN21, "vae", "wan_2.1_vae")
UMT5 = _repackaged(_WAN21, "text_encoders", "umt5_xxl_fp8_e4m3fn_scaled")
# From the README of thu-ml/TurboDiffusion, at commit 07ce6a9.
TURBO_WAN = ModelFile(
    "diffusion_models",
    "https://huggingface.co/TurboDiffusion/TurboWan2.1-T2V-1.3B-480P/resolve/main/TurboWan2.1-T2V-1.3B-480P.pth",
)

HUNYUAN = _repackaged(_HUNYUAN, "diffusion_models", "hunyuan_video_t2v_720p_bf16")
HUNYUAN_VAE = _repackaged(_HUNYUAN, "vae", "hunyuan_video_vae_bf16")
LLAVA = _repackaged(_HUNYUAN, "text_encoders", "llava_llama3_fp8_scaled")
CLIP_L = ModelFile(
    "text_encoders", "https://huggingface.co/comfyanonymous/flux_text_encoders/resolve/main/clip_l.safetensors"
)

H3 = _repackaged(_H3, "diffusion_models", "minimax_h3_fl2va_pruned_int8_convrot")
H3_VIDEO_VAE = _repackaged(_H3, "vae", "minimax_h3_video_vae_int8_convrot")
H3_AUDIO_VAE = _repackaged(_H3, "vae", "minimax_h3_audio_vae_fp32")
QWEN3_VL = _repackaged(_H3, "text_encoders", "qwen3vl_32b_minimax_h3_nvfp4_awq")

LTX2 = ModelFile("checkpoints", f"{_LIGHTRICKS_LTX2}/ltx-2-19b-dev-fp8.safetensors")
LTX2_DISTILLED_LORA = ModelFile("loras", f"{_LIGHTRICKS_LTX2}/ltx-2-19b-distilled-lora-384.safetensors")
LTX2_UPSCALER = ModelFile("latent_upscale_models", f"{_LIGHTRICKS_LTX2}/ltx-2-spatial-upscaler-x2-1.0.safetensors")
LTX23 = ModelFile(
    "checkpoints", "https://huggingface.co/Lightricks/LTX-2.3-fp8/resolve/main/ltx-2.3-22b-dev-fp8.safetensors"
)
LTX23_DISTILLED_LORA = _repackaged(_LTX23, "loras", "ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16")
LTX23_UPSCALER = ModelFile(
    "latent_upscale_models",
    "https://huggingface.co/Lightricks/LTX-2.3/resolve/main/ltx-2.3-spatial-upscaler-x2-1.1.safetensors",
)
GEMMA = _repackaged(_LTX2, "text_encoders", "gemma_3_12B_it_fp4_mixed")
