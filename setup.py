"""Builds the kernels. Everything else about the package is in pyproject.toml."""

import os
import runpy
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PLATFORM = sysconfig.get_platform()  # a cross build names its target in _PYTHON_HOST_PLATFORM
FOR_WINDOWS = PLATFORM.startswith("win")

# No -march and no fast-math. Contraction is off so that the source alone decides what is fused.
FLAGS = {
    "unix": ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"],
    "msvc": ["/std:c11", "/O2", "/GL-"],  # link-time optimisation could leak AVX into the baseline
}
DEBUG_FLAGS = ["-O1", "-g1"]  # under the sanitizers, -O3 takes four times as long to compile
MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move"]  # its GCC cannot align the stack for AVX
AVX2 = ["-mavx2", "-mfma"]
AVX512 = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"]
DOTPROD = "-mcpu=generic+dotprod" if "zig" in os.environ.get("CC", "") else "-march=armv8.2-a+dotprod"
LINUX_ARM_FLAGS = {"neon_dotprod": [DOTPROD]}  # compilers for macOS assume it
ISA_FLAGS = {
    "unix": {
        "avx2": AVX2,
        "avx2_vnni": AVX2,
        "avx512": AVX512,
        "avx512_bf16": [*AVX512, "-mavx512bf16"],
        "avx512_vnni": [*AVX512, "-mavx512vnni"],
    },
    "msvc": {"avx2": ["/arch:AVX2"], "avx512": ["/arch:AVX512"]},
}


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").glob(pattern))


class BuildKernels(build_ext):
    """Compiles each instruction set's stub with its own flags, which Extension cannot express."""

    def build_extension(self, ext: Extension) -> None:
        family = "msvc" if self.compiler.compiler_type == "msvc" else "unix"
        # A macOS universal build compiles each file twice; the stubs are empty on the wrong side.
        targets_x86 = any(word in PLATFORM for word in ("x86_64", "amd64", "universal"))
        prefix = ["-Xarch_x86_64"] if PLATFORM.startswith("macosx") else []
        flags = FLAGS[family] + MINGW_FLAGS * (self.compiler.compiler_type == "mingw32" and targets_x86)
        flags += ["-DFS_BUILDS_DOTPROD"] * (PLATFORM == "linux-aarch64")
        if self.debug and family == "unix":
            flags += DEBUG_FLAGS
        ext.extra_compile_args = flags
        ext.libraries = [] if FOR_WINDOWS else ["m", "pthread"]
        ext.extra_objects = []
        for stub in files("isa/*.c"):
            isa_flags = ISA_FLAGS[family].get(Path(stub).stem, []) if targets_x86 else []
            if PLATFORM == "linux-aarch64":
                isa_flags = LINUX_ARM_FLAGS.get(Path(stub).stem, [])
            ext.extra_objects += self.compiler.compile(
                [stub],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=flags + [word for flag in isa_flags for word in (*prefix, flag)],
            )
        super().build_extension(ext)

    def get_ext_filename(self, fullname: str) -> str:
        name = super().get_ext_filename(fullname)
        return name.replace(".abi3.so", ".pyd") if FOR_WINDOWS else name  # setuptools knows only this machine's suffix

    def copy_extensions_to_source(self) -> None:
        for old in Path("fastseq/backends/cpu").glob("_fastseq_kernels.cp*"):
            old.unlink()  # a build for one Python would be imported before that for the stable ABI
        super().copy_extensions_to_source()


# One wheel serves Python 3.11 and later. Free-threaded Python has no such stable interface.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "fastseq.backends.cpu._fastseq_kernels",  # threadpoolctl finds the library by this name
    sources=["csrc/binding.pyx", *files("ops/*.c"), *files("runtime/*.c")],
    include_dirs=["csrc"],
    depends=files("**/*.h") + files("isa/*.c"),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
)

# A build front end does not put this folder on the path, so the generator cannot be imported.
GENERATED = Path("build/generated")
runpy.run_path("csrc/declarations.py")["write_pxd"](Path("csrc/fastseq.h"), GENERATED / "c_api.pxd")

setup(
    ext_modules=cythonize([kernels], build_dir="build", include_path=["csrc", str(GENERATED)]),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
