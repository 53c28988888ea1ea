"""Checks a wheel without running it: its size, its tags, and what its extension exports and loads.

Usage: python tools/check_wheel.py WHEEL. For Linux, auditwheel must first derive the tag from the libraries.
"""

import sys
import zipfile
from pathlib import Path

import lief
from packaging.utils import parse_wheel_filename

LARGEST_WHEEL = 3_000_000  # bytes
EXTENSION = "fastseq/backends/cpu/_fastseq_kernels"
ENTRY_POINT = "PyInit__fastseq_kernels"


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"{what}: found {found}, but wanted {wanted}")


def check_windows(binary: lief.PE.Binary, platform: str) -> None:
    expect("the tag", platform, f"win_{binary.header.machine.name.lower()}")
    expect("the exports", [function.name for function in binary.exported_functions], [ENTRY_POINT])
    beyond_c_runtime = {name.lower() for name in binary.libraries if not name.startswith("api-ms-win-crt-")}
    expect("the libraries", beyond_c_runtime, {"kernel32.dll", "python3.dll"})


def check_macos(binary: lief.MachO.Binary, platform: str) -> None:
    major, minor, _ = binary.build_version.minos
    expect("the tag", platform, f"macosx_{major}_{minor}_{binary.header.cpu_type.name.lower()}")
    exports = [symbol.name for symbol in binary.exported_symbols if not symbol.name.startswith("__")]
    expect("the exports", exports, [f"_{ENTRY_POINT}"])
    loaded = [library.name for library in binary.libraries if library.command.name != "ID_DYLIB"]
    expect("the libraries", loaded, ["/usr/lib/libSystem.B.dylib"])
    # The linker leaves any symbol that it cannot find to be looked up at import. Only Python's would be found.
    unresolved = {binding.symbol.name for binding in binary.bindings if binding.library_ordinal < 0}
    expect("the missing symbols", [name for name in unresolved if not name.startswith(("_Py", "__Py"))], [])
    expect("a code signature, which Apple silicon requires", binary.has_code_signature, True)


def check(path: Path) -> None:
    size = path.stat().st_size
    expect(f"a size below {LARGEST_WHEEL:,} bytes", size < LARGEST_WHEEL, True)
    *_, tags = parse_wheel_filename(path.name)
    expect("the Python tags", {(tag.interpreter, tag.abi) for tag in tags}, {("cp311", "abi3")})
    platform = min(tag.platform for tag in tags)
    name = EXTENSION + (".pyd" if platform.startswith("win") else ".abi3.so")
    with zipfile.ZipFile(path) as wheel:
        expect("the extensions", [x for x in wheel.namelist() if x.endswith((".so", ".pyd"))], [name])
        extension = wheel.read(name)
    if platform.startswith("win"):
        check_windows(lief.parse(extension), platform)
    elif platform.startswith("macosx"):
        check_macos(lief.parse(extension), platform)
    else:
        expect("a tag for glibc 2.17", any(tag.platform.startswith("manylinux_2_17_") for tag in tags), True)
    print(f"{path.name} passes, and has {size:,} bytes")


if __name__ == "__main__":
    lief.logging.disable()
    check(Path(sys.argv[1]))
