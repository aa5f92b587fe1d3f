"""A job in a container, the package, and the files in docker/."""

import json
import shutil
import subprocess
import sys
import tarfile
import textwrap
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.on("cpu")
CONTAINED = """
    import json, os, sys
    from tests.client.harness import assert_same_bits, mlp, train, with_adam

    assert os.getpid() == 1 and not os.path.exists(sys.argv[1] + "/seen")
    print(json.dumps(assert_same_bits(lambda: with_adam(mlp()), train)))
"""


def test_a_job_in_other_pid_and_mount_namespaces_needs_only_the_socket(start_daemon, monkeypatch):
    apart = ["unshare", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    daemon = start_daemon()
    (daemon.drive / "seen").touch()
    monkeypatch.setenv("TIERD_SOCKET", str(daemon.socket))
    hiding = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@" "$0"', daemon.drive]
    command = [*apart, *hiding, sys.executable, "-c", textwrap.dedent(CONTAINED)]
    stats = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert (
        stats["pid"] > 1 and daemon.get("/v1/status")["drives"][0]["written_bytes"] >= stats["written_bytes"]
    )


def test_the_wheel_is_built_from_the_sdist_and_has_the_dashboard_and_the_types(folder):
    build = [sys.executable, "-m", "hatchling", "build", "-d", folder, "-t"]
    subprocess.run([*build, "sdist"], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        sdist.extractall(folder / "source", filter="data")
    subprocess.run(
        [*build, "wheel"], cwd=next((folder / "source").iterdir()), check=True, capture_output=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info" not in name}
    wanted = {
        str(path.relative_to(package.parent))
        for package in (ROOT / "tierd", ROOT / "client/tierd_client")
        for path in package.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert names == wanted >= {"tierd/py.typed", "tierd_client/py.typed", "tierd/serve/dashboard/index.html"}
