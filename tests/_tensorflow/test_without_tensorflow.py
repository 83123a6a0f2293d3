import subprocess
import sys

import pytest

import hlocall


def test_importing_hlocall_imports_no_part_of_tensorflow():
    script = "import sys, hlocall; sys.exit(any(name.startswith(('tensorflow', 'keras')) for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_missing_package_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(hlocall.HloCallError, match="pip install tensorflow"):
        hlocall.from_tensorflow(None, ())
