"""The judge of every output. It lives in bench/, which is installed, because `attention-patch bench` needs it too."""

from .checkout import import_as_attention_patch

import_as_attention_patch()

from attention_patch.bench.fp64 import *  # noqa: E402, F403
