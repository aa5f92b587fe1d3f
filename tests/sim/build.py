"""Compiling the simulated GPU, once for each version of its source and of torch."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent / "native"
BUILDS = Path(__file__).parents[2] / "build" / "sim"


@functools.cache
def libraries():
    """The folder with `backend.so` and the stand-ins for NVIDIA's libraries."""
    inputs = [path.read_bytes() for path in (*sorted(SOURCE.iterdir()), Path(__file__))]
    digest = hashlib.sha256(b"".join(inputs) + str(_torch()).encode()).hexdigest()[:12]
    folder = BUILDS / f"{importlib.metadata.version('torch')}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _compile(folder)
            (folder / "done").touch()
    return folder


def _torch():
    return Path(importlib.util.find_spec("torch").origin).parent


def _compile(folder):
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        raise RuntimeError("The simulated GPU needs a C++20 compiler. Install g++, or set CXX.")

    def link(name, sources, *flags):
        common = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-Wl,-rpath,$ORIGIN"]
        command = [compiler, *common, "-o", name, *(SOURCE / source for source in sources), *flags]
        subprocess.run(command, cwd=folder, check=True)

    link("libcuda.so.1", ["streams.cc", "memory.cc", "driver.cc"], "-O2")
    link("libcufile.so.0", ["cufile.cc"], "libcuda.so.1")
    link("libnvidia-ml.so.1", ["nvml.cc"])
    torch = _torch()
    flags = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    if "clear_data_ptr_access_error" in (torch / "include/c10/core/StorageImpl.h").read_text():
        flags.append("-DTORCH_CAN_ALLOW_ACCESS")
    link("backend.so", ["backend.cc", "kernels.cc"], "libcuda.so.1", *flags)
