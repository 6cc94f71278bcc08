"""`--preload auto`: chooses the imports of a script that can be made before the script starts."""

import importlib.util
import os
import re
import sys
from collections.abc import Collection

from psboot.base.script_imports import ScriptImports

AUTO = "auto"
_ON_TORCH = ("torchvision", "lightning", "pytorch_lightning", "transformers", "accelerate")
SAFE = ("numpy", "scipy", "sklearn", "torch", "tensorflow", "keras", "jax", *_ON_TORCH)
# These are not preloaded, and do not mind coming after the safe ones. Any other library may have
# to come first, as comet_ml and isaacgym do, so nothing that follows it is preloaded.
_INDIFFERENT = frozenset(
    """
    absl albumentations attr attrs click cv2 datasets deepspeed diffusers dotenv einops evaluate
    fire flax gym gymnasium h5py huggingface_hub hydra loguru matplotlib ml_collections mlflow nltk
    omegaconf optax optuna orbax packaging pandas peft PIL psboot psutil pydantic regex requests
    rich safetensors seaborn sentencepiece six tensorboard tensorboardX tiktoken timm tokenizers
    torchaudio torchmetrics tqdm trl typer typing_extensions tyro wandb webdataset yaml
    """.split()  # noqa: SIM905
)
# Modules that a library imports only when they are used: that library, and the calls that use them.
_LAZY_PARTS = {
    "torch._dynamo": (
        ("torch", *_ON_TORCH),
        r"optim\.\w+|SGD|AdamW?|torch\.compile|DDP|DistributedDataParallel|\w*Trainer",
    ),
    "transformers.Trainer": (("transformers",), r"transformers\.Trainer"),
    "keras": (("tensorflow",), r"keras\.[\w.]+"),
}
# Earlier releases keep the count of cards from its first use, which may be during an import.
_FIRST_SAFE_TORCH = (2, 4)


def early_imports(imports: ScriptImports, unsafe: Collection[str] = ()) -> list[str]:
    """Return the modules to preload, in the script's order. None follows one that is `unsafe`."""
    # Forked tasks share the seed of Python's hashes, which such a script would notice.
    if "hash" in imports.calls and "PYTHONHASHSEED" not in os.environ:
        return []
    modules = []
    for name, is_early in imports.modules.items():
        top = name.partition(".")[0]
        is_known = top in SAFE or top in _INDIFFERENT or top in sys.stdlib_module_names
        if name in unsafe and top in _ON_TORCH and is_early and "torch" not in unsafe:
            modules.append("torch")  # It would have come first.
        if name in unsafe or top in unsafe or not (is_known or _is_missing(top)):
            break
        if is_early and top in SAFE and not _is_missing(top):
            modules.append(name.removesuffix(".*"))
    libraries = {name.partition(".")[0] for name in modules}
    # There is no telling when a lazy part is first used, so skip them all if the script changes its
    # environment anywhere.
    for part, (users, uses) in _LAZY_PARTS.items() if imports.is_untouched else ():
        is_used = any(re.search(rf"(^|\.)({uses})$", call) for call in imports.calls)
        if is_used and libraries.intersection(users) and part not in unsafe:
            modules.append(part)
    return list(dict.fromkeys(modules))


def libraries_unfit_for_gpus() -> tuple[str, ...]:
    """Return the installed libraries whose forks could see other cards than their own."""
    spec = importlib.util.find_spec("torch")
    path = os.path.join(os.path.dirname(spec.origin or ""), "version.py") if spec else ""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            found = re.search(rb"__version__ = .(\d+)\.(\d+)", file.read())
        if found and (int(found[1]), int(found[2])) < _FIRST_SAFE_TORCH:
            return ("torch", *_ON_TORCH)
    return ()


def _is_missing(library: str) -> bool:
    return not library or (library not in sys.modules and not importlib.util.find_spec(library))
