"""The dependencies resolve to wheels on platforms that the tests do not run on."""

import re
import subprocess

import pytest

from tests.helpers.paths import ROOT


@pytest.mark.slow
def test_numba_resolves_to_a_wheel_on_intel_macos():
    command = ["uv", "pip", "compile", "--python-platform=x86_64-apple-darwin", "--python-version=3.11"]
    requirements = subprocess.check_output([*command, ROOT / "pyproject.toml"], text=True)
    pins = re.findall(r"(?m)^(?:numba|llvmlite)==\S+", requirements)
    assert len(pins) == 2
    subprocess.run([*command, "--only-binary=:all:", "-"], input="\n".join(pins), text=True, check=True)
