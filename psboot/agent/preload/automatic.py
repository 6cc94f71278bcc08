"""`--preload auto`: the heavy libraries of a script that are known to fork safely."""

from psboot.base.script_imports import ScriptImports

AUTO = "auto"
_SAFE = ("numpy", "scipy", "sklearn", "torch", "torchvision", "tensorflow", "keras", "jax")
# These read a task's rank at import, so only the library under them is preloaded.
_BUILT_ON_TORCH = ("lightning", "pytorch_lightning", "accelerate", "deepspeed", "timm")
# For each library, a module that it imports lazily, and the words in a script that imply its use.
_LAZY_PARTS = {
    "torch": ("torch._dynamo", {"optim", "compile", "DistributedDataParallel", *_BUILT_ON_TORCH}),
    "tensorflow": ("keras", {"keras"}),
}


def heavy_libraries(imports: ScriptImports) -> list[str]:
    """Return the modules to preload, in the script's order."""
    modules, words = (
        [],
        imports.words | {part for name in imports.modules for part in name.split(".")},
    )
    for name, is_untouched in imports.modules.items():
        top = name.partition(".")[0]
        if is_untouched and top in _SAFE + _BUILT_ON_TORCH:
            # A part such as torch.utils.tensorboard may bring in anything.
            is_plain = top in ("scipy", "sklearn")
            modules += ["torch"] if top in _BUILT_ON_TORCH else [top]
            modules += [".".join(name.split(".")[:2])] if is_plain else []
    # There is no telling when a lazy part is first used, so skip them all if the script changes its
    # environment anywhere.
    words = words if imports.is_untouched else set()
    modules += [
        part for top, (part, uses) in _LAZY_PARTS.items() if top in modules and uses & words
    ]
    return list(dict.fromkeys(modules))
