"""Settings of the whole process that suit training. Importing or building an agent changes none."""

import os

import jax
import platformdirs

from agents.backend import allocator

_OPT_OUT = "LEVODOPA_KEEP_PROCESS"


def prepare_process() -> None:
    """Shares a GPU, keeps compiled programs on disk, and keeps XLA's freed memory on a CPU.

    The commands call it. From Python, call it before JAX first computes anything. It leaves
    what the user has set, and does nothing if the variable LEVODOPA_KEEP_PROCESS is set.
    """
    if os.environ.get(_OPT_OUT):
        return
    # By default JAX takes 75% of a GPU when it first uses it, and leaves none for a second run.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    allocator.keep_freed_memory()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("levodopa") / "xla"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
