"""pyproject.toml declares every imported package, with the lower bound that `make test-colab` tests."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
COLAB_PYTHON_VERSION = "3.13"
NOT_ON_COLAB = {"greenlet", "lpips", "open-clip-torch", "pillow-heif"}


def parse_versions(requirement_lines):
    """Map each distribution to the version in its only specifier that applies on Colab."""
    versions = {}
    for requirement in map(Requirement, requirement_lines):
        if requirement.marker is None or requirement.marker.evaluate({"python_version": COLAB_PYTHON_VERSION}):
            (specifier,) = requirement.specifier
            versions[canonicalize_name(requirement.name)] = specifier.version
    return versions


def read_lower_bounds():
    return parse_versions(tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"])


def read_colab_versions():
    lines = (ROOT / "tests" / "colab-constraints.txt").read_text("utf-8").splitlines()
    return parse_versions(line for line in lines if line and not line.startswith("#"))


def read_sources():
    """Yield the Python source of every module and every notebook cell."""
    for path in (ROOT / "stylelab").rglob("*.py"):
        yield path.read_text("utf-8")
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "code":
                yield TransformerManager().transform_cell(cell.source)


def find_imported_packages(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_dependencies_include_every_imported_package():
    imported_packages = {package for source in read_sources() for package in find_imported_packages(source)}
    third_party_packages = imported_packages - sys.stdlib_module_names - {"stylelab"}
    distributions = packages_distributions()
    imported_distributions = {canonicalize_name(distributions[package][0]) for package in third_party_packages}
    assert {"pillow", "traitlets"} <= imported_distributions
    assert imported_distributions - read_lower_bounds().keys() == set()


def test_colab_constraints_pin_every_dependency():
    assert read_lower_bounds().keys() - read_colab_versions().keys() == NOT_ON_COLAB


def test_lower_bounds_match_colab_versions():
    lower_bounds, colab_versions = read_lower_bounds(), read_colab_versions()
    for name in lower_bounds.keys() & colab_versions.keys():
        lower_bound, colab_version = Version(lower_bounds[name]), Version(colab_versions[name])
        assert lower_bound <= colab_version, name
        assert (lower_bound.major, lower_bound.minor) == (colab_version.major, colab_version.minor), name
