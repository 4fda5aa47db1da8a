"""Craftax-Classic (Matthews et al. 2024), an environment in JAX. It needs `pip install craftax`."""

import importlib
from typing import Any

import gin


@gin.configurable
def craftax_classic() -> Any:
    """The symbolic game. Levodopa restarts its episodes, so its own costly reset is turned off."""
    craftax = importlib.import_module("craftax.craftax_env")
    return craftax.make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
