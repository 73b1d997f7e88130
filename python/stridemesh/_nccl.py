"""Importing this makes the process use the NCCL that pip installed, if there is one.

A process holds one NCCL, the first that is loaded. PyTorch cannot start on an older one than its
own, and the compiled module would otherwise load the system's.
"""

import contextlib
import ctypes
import os
import sys

for _folder in sys.path:
    _library = os.path.join(_folder, "nvidia", "nccl", "lib", "libnccl.so.2")
    if os.path.exists(_library):
        with contextlib.suppress(OSError):  # The system's may still do.
            ctypes.CDLL(_library)
        break
