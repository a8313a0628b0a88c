"""The registry of method specifications, and the lazy import of their implementations."""

import subprocess
import sys

import pytest

from wsinorm.errors import InvalidArgumentError
from wsinorm.methods.interface import Method
from wsinorm.methods.loaders import load_method
from wsinorm.methods.registry import METHODS, get_method_spec


@pytest.mark.parametrize("name", METHODS)
def test_every_registered_method_has_implementation(name):
    assert isinstance(load_method(name), Method)


@pytest.mark.parametrize("name", ["magic", None, ["rfcc"]])
def test_unknown_method_error_names_parameter_and_choices(name):
    with pytest.raises(InvalidArgumentError, match="Choose from rfcc") as raised:
        get_method_spec(name)
    assert raised.value.parameter == "method"


def test_loading_one_method_imports_no_other():
    script = """
import sys
from wsinorm.methods.loaders import load_method
from wsinorm.methods.settings import FitSettings

FitSettings("rfcc")
load_method("macenko")
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "wsinorm.methods.baselines.macenko" in modules
    assert "wsinorm.methods.baselines.khan" not in modules
    assert not [name for name in modules if name.startswith("wsinorm.methods.rfcc")]
