"""`attention-patch bench` from a clone, without installing the package."""

from __future__ import annotations

import sys

from attention_patch.cli.main import main

OTHER_NAMES = {"sla 0.9 drop": "sla-plain", "sla 0.9 summarize": "sla-summarize"}

if __name__ == "__main__":
    sys.exit(main(["bench", *(OTHER_NAMES.get(word, word) for word in sys.argv[1:])]))
