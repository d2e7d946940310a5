"""The private parts of JAX that jaxemb relies on, and what it leaves of the host program's JAX."""

import os
import pkgutil
import re

import jax
import pytest

from jaxemb.devices import private_jax
from jaxemb.planning.topologies import tpu_compiler
from tests.tiny import ROOT


@pytest.mark.parametrize(
    "name",
    [
        "jax._src.distributed:global_state.client",
        "jax._src.distributed:global_state.process_id",
        "jax._src.lib:_jax.DistributedRuntimeClient.key_value_set",
        "jax._src.lib:_jax.DistributedRuntimeClient.key_value_dir_get",
        "jax._src.lib:_jax.DistributedRuntimeClient.key_value_try_get",
        "jax._src.tpu_custom_call:_FWD_COMPAT_VERSION",
        *["jax._src.tpu_custom_call:ir_version_override"] * (jax.__version_info__ >= (0, 12)),
    ],
)
def test_a_private_name_has_not_moved(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"JAX {jax.__version__} has no {name}. Adapt {private_jax.__file__} to it.")


def test_one_module_imports_private_jax():
    files = (ROOT / "jaxemb").rglob("*.py")
    importers = [file.name for file in files if re.search(r"jax\._src", file.read_text("utf-8"))]
    assert importers == ["private_jax.py"]


def test_the_tpu_compilers_variables_do_not_outlast_it(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "mine")
    before = dict(os.environ)
    with tpu_compiler():
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
        assert os.environ["TPU_WORKER_HOSTNAMES"] == "mine"
    assert dict(os.environ) == before
