"""`python PACK_FOLDER COMMAND`: the command, from a folder of any name and without pip."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    pack = Path(__file__).resolve().parent
    # Python puts the folder first on the path, where its `kernels` and `tools` would hide other packages.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != pack]
    spec = importlib.util.spec_from_file_location("attention_patch", pack / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    sys.exit(importlib.import_module(".cli.main", spec.name).main())
