"""The tree stays readable at a glance, and the layers stay pure."""

import re
from collections import Counter

import pytest

from tests.tiny import ROOT

PACKAGE = ROOT / "jaxemb"


@pytest.mark.parametrize("tree", ["jaxemb", "tests", "benchmarks"])
def test_no_folder_has_more_than_fifteen_source_files(tree):
    sizes = Counter(path.parent for path in (ROOT / tree).rglob("*.py"))
    assert sizes
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_no_two_modules_share_a_name():
    """A family is named as transformers names it, so XLNet's has its architecture's name."""
    paths = (path for path in PACKAGE.rglob("*.py") if path.parent.name != "families")
    names = Counter(path.name for path in paths if path.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_tests_mirror_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    others = {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()}
    assert others == {"buckets", "launch", "oracles", "recorded"}


@pytest.mark.parametrize("folder", ["layers", "models", "inference", "training"])
def test_no_module_is_changed_from_outside(folder):
    sources = {path: path.read_text("utf-8") for path in (PACKAGE / folder).rglob("*.py")}
    ambient = re.compile("ContextVar|intercept_methods")
    assert sources
    assert [path for path, source in sources.items() if ambient.search(source)] == []
