"""The demo: samples a small Wan model in a real ComfyUI, with and without the patch."""

from __future__ import annotations

import argparse
import sys

from . import environment


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m tools.demo", description=__doc__)
    parser.add_argument("comfyui", metavar="COMFYUI_DIR", nargs="?", help="your ComfyUI; by default, the pinned one")
    environment.set_up(parser.parse_args().comfyui)
    return environment.run("-m", "tools.demo_samples")


if __name__ == "__main__":
    sys.exit(main())
