import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from offtarget import OfftargetError
from offtarget.sandbox import Limits, Sandbox, client

if sys.argv[1] == "on disk":
    client._IN_MEMORY = False
try:
    sandbox = Sandbox()
    for source, value in [("print('x' * 99999)", "0"), ("", "'x' * 99999"), ("#" * 99999, "0")]:
        print(sandbox.run([source], value, Limits()).status)
except OfftargetError as error:
    print(error)
"""


@pytest.mark.parametrize("files", ["in memory", "on disk"])
def test_a_nearly_full_temporary_folder_fails_no_program(files, tmp_path):
    mount = 'mount -t tmpfs -o size=16k tmpfs "$TMPDIR" && exec "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "capture_output": True, "text": True}
    if subprocess.run([*small, "true"], check=False, **options).returncode:
        pytest.skip("this machine lets no user mount a small file system")
    ran = subprocess.run([*small, sys.executable, "-c", SCRIPT, files], check=True, **options)
    if files == "in memory" and hasattr(os, "memfd_create"):
        assert ran.stdout.split() == ["returned"] * 3
    else:
        [line] = ran.stdout.splitlines()
        assert line.endswith(f"{tmp_path} is nearly full; make room there")
