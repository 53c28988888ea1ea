"""Prints what a reader of the report needs to know about this machine, and nothing that identifies it."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata

PROGRAMS = {
    "GPU": ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"],
    "Commit": ["git", "describe", "--always", "--dirty"],
}
PACKAGES = r"cupy.*|cython|numpy|nvidia-(cublas|cuda-nvrtc|cudnn).*|peft|pytest|setuptools|torch|transformers"


def main() -> None:
    print(f"System: {platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    versions = {f"{x.name} {x.version}" for x in metadata.distributions() if re.fullmatch(PACKAGES, str(x.name), re.I)}
    print(f"Packages: {', '.join(sorted(versions, key=str.lower))}")
    for title, command in PROGRAMS.items():
        found = subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""
        print(f"{title}: {found.strip() or f'unknown, since {command[0]} is absent or failed'}")


if __name__ == "__main__":
    main()
