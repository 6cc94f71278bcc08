"""Which libraries `--preload auto` picks from a script's imports."""

import pytest

from psboot.agent.preload.automatic import SAFE, early_imports
from psboot.base.script_imports import ScriptImports

SETS = "os.environ['TF_CPP_MIN_LOG_LEVEL'] = '2'"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"t.py": "import os, numpy as np\nfrom torch import nn"}, "numpy torch.nn"),
        ({"t.py": "import torch\ntorch.optim.SGD()"}, "torch torch._dynamo"),
        ({"t.py": "import torch.optim"}, "torch.optim"),
        ({"t.py": "import lightning as L\nL.Trainer()"}, "lightning torch._dynamo"),
        ({"t.py": "from transformers import Trainer"}, "transformers.Trainer"),
        ({"t.py": "import tensorflow as tf\ntf.keras.Model()"}, "tensorflow keras"),
        ({"t.py": "def main():\n    import jax\nif __name__ == '__main__':\n    main()"}, "jax"),
        ({"t.py": "def unused():\n    import jax"}, ""),
        ({"t.py": "import numpy\nif slow:\n    import jax"}, "numpy"),
        ({"t.py": "if done:\n    sys.exit()\nimport jax"}, ""),
        ({"t.py": "import numpy, yaml, missing, torch, unknown, jax"}, "numpy torch"),
        ({"t.py": "log = logging.getLogger(__name__)\nprint(1)\nimport torch"}, "torch"),
        ({"t.py": "import numpy\nwarnings.simplefilter('error')\nimport torch"}, "numpy"),
        ({"t.py": "logging.basicConfig()\nimport lightning"}, ""),
        ({"t.py": "random.seed(0)\nimport lightning"}, ""),
        ({"t.py": "import numpy as np\nnp.float = float\nimport scipy"}, "numpy"),
        ({"t.py": "import torch\ntorch.manual_seed(0)\noptim.Adam()"}, "torch torch._dynamo"),
        ({"t.py": f"def a():\n    b()\ndef b():\n    {SETS}\na()\nimport tensorflow"}, ""),
        ({"t.py": f"class A:\n    def __init__(self):\n        {SETS}\nA()\nimport jax"}, ""),
        ({"t.py": "import numpy\nseed = hash(name)"}, ""),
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
def test_libraries(tmp_path, monkeypatch, files, expected):
    (site := tmp_path / "site-packages").mkdir()
    for name in (*SAFE, "unknown"):
        (site / f"{name}.py").touch()
    monkeypatch.syspath_prepend(site)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)

    assert early_imports(ScriptImports("script", str(tmp_path / "t.py"))) == expected.split()
