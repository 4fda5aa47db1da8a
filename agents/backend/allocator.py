"""Makes the C library keep the scratch memory that XLA frees after every update on a CPU.

glibc gives a thread heaps of 64 MB, and unmaps one as soon as it is empty. Once an update's 30 MB
of scratch no longer fit in the first, each update maps a second and faults it in, page by page.
"""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # From malloc.h.
_HEAP_BYTES = 64 * 2**20


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory. The setting holds for the whole process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, _HEAP_BYTES)
        # Any setting stops this threshold from rising by itself, so it starts at its limit.
        mallopt(_M_MMAP_THRESHOLD, _HEAP_BYTES // 2)
