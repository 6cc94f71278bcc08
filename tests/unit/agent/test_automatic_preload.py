"""Which libraries `--preload auto` picks from a script's imports."""

import pytest

from psboot.agent.preload.automatic import heavy_libraries
from psboot.base.script_imports import ScriptImports

SETS = "os.environ['TF_CPP_MIN_LOG_LEVEL'] = '2'"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"t.py": "import os, numpy as np\nfrom torch import nn"}, "numpy torch"),
        ({"t.py": "import torch\ntorch.optim.SGD"}, "torch torch._dynamo"),
        ({"t.py": "import lightning"}, "torch torch._dynamo"),
        ({"t.py": "import tensorflow as tf\ntf.keras.Model"}, "tensorflow keras"),
        ({"t.py": "def main():\n    import jax.numpy"}, "jax"),
        (
            {
                "t.py": "from net import a",
                "net/__init__.py": "from . import a",
                "net/a.py": "import jax",
            },
            "jax",
        ),
        ({"t.py": "import jax", "jax.py": "import numpy"}, "numpy"),
        ({"t.py": f"import numpy\n{SETS}\nimport tensorflow"}, "numpy"),
        ({"t.py": f"import tensorflow\n{SETS}"}, "tensorflow"),
        ({"t.py": f"import tensorflow\n{SETS}\nimport keras"}, "tensorflow"),
        ({"t.py": "env = os.environ\nenv['A'] = '1'\nimport numpy"}, ""),
        ({"t.py": "import quiet, tensorflow", "quiet.py": SETS}, ""),
        ({"t.py": f"def quiet():\n    {SETS}\nimport numpy\nquiet()\nimport tensorflow"}, "numpy"),
        (
            {"t.py": f"def train():\n    import tensorflow\ndef main():\n    {SETS}\n    train()"},
            "",
        ),
        ({"t.py": "os.environ.setdefault('JAX_PLATFORMS', 'cpu')\nimport jax"}, ""),
        ({"t.py": "os.environ['MASTER_PORT'] = '1'\nimport torch"}, "torch"),
        ({"t.py": "sys.path.insert(0, 'fork')\nimport torch"}, ""),
        ({"t.py": "import torch\nthis is no Python"}, ""),
    ],
)
def test_libraries(tmp_path, files, expected):
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)

    assert heavy_libraries(ScriptImports("script", str(tmp_path / "t.py"))) == expected.split()
