"""Says why the package cannot be loaded. The operator may provide it to an image that it does not
suit, with no pip to refuse it, so this file keeps to what any Python 3 can read."""

import importlib
import os
import platform
import sys


def _refusal(cause: object) -> ImportError:
    return ImportError(
        f"the paceline package in {os.path.dirname(__file__)} cannot be loaded: {cause}. It needs "
        "CPython 3.10 or later, NumPy, and a C library like the one that it was built with. This "
        f"is {platform.python_implementation()} {platform.python_version()} with "
        f"{' '.join(platform.libc_ver()).strip() or 'no glibc'}. Install Paceline here with pip."
    )


if sys.version_info < (3, 10):  # noqa: UP036
    raise _refusal("this Python is too old")
try:
    importlib.import_module("numpy")
    importlib.import_module("paceline._native")
except ImportError as error:
    raise _refusal(error) from error
