"""Builds the simulated accelerator into a folder, which PYTHONPATH then names: python build.py FOLDER"""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def build(folder, compiler="g++"):
    package, torch = folder / "simulated_device", Path(find_spec("torch").origin).parent
    shutil.copytree(HERE / "simulated_device", package, dirs_exist_ok=True)
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
    libraries = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
    subprocess.run([compiler, *flags, HERE / "backend.cpp", *libraries, "-o", package / "backend.so"], check=True)

    # torch loads the back ends of installed packages as it is imported.
    metadata = folder / "simulated_device-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-device\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nsim = simulated_device:load\n")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
