"""Python's lazy imports (PEP 810) for the two libraries that import the most code that stylelab never runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# diffusers imports all of its models with any one of them, and calls peft in every U-Net pass. peft in turn imports
# transformers' models, and those import SciPy.
LAZY_PACKAGES = ("diffusers", "peft")


@contextmanager
def defer_unused_imports() -> Iterator[None]:
    """In the block, each import statement in `LAZY_PACKAGES` runs only when the name that it binds is first used.

    The mode is global, so it is for the command, which owns its process. It has no effect before Python 3.15.
    """
    if sys.version_info >= (3, 15):
        previous_mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
        sys.set_lazy_imports_filter(lambda importer, *_: str(importer).partition(".")[0] in LAZY_PACKAGES)
        sys.set_lazy_imports("all")
        try:
            yield
        finally:
            sys.set_lazy_imports(previous_mode)
            sys.set_lazy_imports_filter(previous_filter)
    else:
        yield
