"""The modules that the command must not import for the compact model, since imports dominate a short run."""

import subprocess
import sys

import pytest

from stylelab.utils.lazy_imports import defer_unused_imports

HAS_LAZY_IMPORTS = sys.version_info >= (3, 15)
UNUSED_MODULES = {"diffusers.pipelines.pipeline_utils", "ipywidgets", "matplotlib", "open_clip", "pandas"}
DEFERRED_MODULES = {"peft.peft_model", "scipy.optimize", "transformers"}  # diffusers would import them
PRINT_MODULES_SCRIPT = "import sys; from stylelab.cli import main; assert main() == 0; print(*sys.modules, sep='\\n')"


def test_compact_transfer_imports_no_unused_library(tmp_path):
    arguments = "transfer sample:cat sample:starry-night --model compact --size 64 --steps 2 -o result.png"
    output = subprocess.check_output([sys.executable, "-c", PRINT_MODULES_SCRIPT, *arguments.split()], cwd=tmp_path)
    imported_modules = set(output.decode().splitlines())
    assert "stylelab.models.compact" in imported_modules
    assert imported_modules & (UNUSED_MODULES | DEFERRED_MODULES if HAS_LAZY_IMPORTS else UNUSED_MODULES) == set()


@pytest.mark.skipif(not HAS_LAZY_IMPORTS, reason="lazy imports need Python 3.15")
def test_defer_unused_imports_affects_only_its_packages_and_block():
    def import_missing_module(importer_name):
        exec("import stylelab_missing_module", {"__name__": importer_name})

    with defer_unused_imports():
        import_missing_module("diffusers.models")
        with pytest.raises(ModuleNotFoundError):
            import_missing_module("custom_method")
    with pytest.raises(ModuleNotFoundError):
        import_missing_module("diffusers.models")
