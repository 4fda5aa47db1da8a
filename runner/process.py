"""Settings of the whole process that suit training. Importing or building an agent changes none."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import platformdirs

from agents.backend import allocator, random_bits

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
    # XLA's cache of tuned kernels ignores whether they must be deterministic. After one run with
    # gpu_options.deterministic = False, it would keep later runs from resuming exactly.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # These two change JAX's internals, and only save time. A later JAX may have moved them.
    with contextlib.suppress(ImportError, AttributeError):
        random_bits.shorten_on_cpu()
    with contextlib.suppress(ImportError, AttributeError):
        cache: Any = importlib.import_module("jax._src.compilation_cache")
        if not isinstance(read := cache.get_executable_and_time, functools.partial):
            cache.get_executable_and_time = functools.partial(_read_or_remove, read)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("levodopa") / "xla"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _read_or_remove(read: Callable[..., Any], key: str, *arguments: Any, **options: Any) -> Any:
    """Reads a compiled program from JAX's cache, or removes it if it is damaged.

    JAX writes an entry in place and never replaces one, so an entry that a full disk cut short
    would be compiled again by every later run.
    """
    try:
        return read(key, *arguments, **options)
    except Exception:
        for path in Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{key}-*"):
            path.unlink(missing_ok=True)
        raise
