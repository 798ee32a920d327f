"""Every template. Saved commands name their nodes by id, so a released template keeps its name and its ids."""

from . import hunyuan, ltx, minimax_h3, wan

TEMPLATES = (
    minimax_h3.image_to_video(),
    minimax_h3.text_to_video(),
    minimax_h3.sweep(),
    ltx.image_to_video(),
    ltx.text_to_video(),
    wan.image_to_video(),
    wan.text_to_video(),
    wan.sla_checkpoint(),
    wan.compare(),
    hunyuan.text_to_video(),
)
