"""The demo's model: a small Wan, trained on drawn scenes, whose latents can be viewed without a VAE."""
