"""Run Python with a simulated GPU: `python tests/simulated_gpu -m pytest -m gpu`.

Requires Linux, a C compiler and a CUDA 13 build of torch. torch's allocator, streams, copies,
autograd threads, graph pools and process groups run unmodified on the CUDA runtime stub in
runtime.c. Only kernels are replaced. docs/architecture.md lists what the simulation can detect.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

source_directory = Path(__file__).resolve().parent
site_packages = Path(sysconfig.get_path("purelib"))
with tempfile.TemporaryDirectory() as build_directory:
    library = Path(build_directory) / "libcuda.so.1"
    include_flags = [
        f"-I{site_packages}/{name}/include" for name in ("nvidia/cu13", "triton/backends/nvidia")
    ]
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *include_flags]
    subprocess.run(["cc", *flags, source_directory / "runtime.c", "-o", library], check=True)
    environment = {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join([str(source_directory), str(source_directory.parents[1])]),
        "TRITON_INTERPRET": "1",
        "TORCHDYNAMO_DISABLE": "1",  # compiled code would need real kernels
    }
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=os.environ | environment))
