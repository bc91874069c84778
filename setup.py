"""Builds the wheel tutti-torch: the launcher, the tools, a private copy of the library with all
that it needs, and the PyTorch backend if this Python has PyTorch.

TUTTI_CONFIGURE holds more options for configure. TUTTI_BUILD names a finished build tree to take
the library from instead.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
GIVEN_TREE = os.environ.get("TUTTI_BUILD")
OPTIONS = shlex.split(os.environ.get("TUTTI_CONFIGURE", ""))
# pip may be run by its path, from an environment that is not activated.
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
OLDEST_TORCH = (2, 10)
PROGRAMS = ["tutti", "ucc_info", "ucc_perftest"]
# A process may hold UCC, or another Tutti. So this copy shares neither file name nor symbols.
THEIRS, OURS, SYMBOL_PREFIX = "libucc.so.1", "libtutti_torch.so", "tutti_torch_"
# Every system has these, or they must match its drivers.
LEFT_TO_THE_SYSTEM = re.compile(
    r"ld-linux|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|cuda|ibverbs|rdmacm|mlx5|nl-.*)\.so"
)

ASK_TORCH = """
import importlib.util, json
if importlib.util.find_spec("torch"):
    import torch
    from torch.utils import cpp_extension
    print(json.dumps({
        "version": torch.__version__.partition("+")[0],
        "headers": cpp_extension.include_paths(),
        "libraries": cpp_extension.library_paths(),
    }))
"""


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    env = os.environ | {"PATH": PATH} | variables
    done = subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout


def find_torch() -> dict[str, Any] | None:
    """Asks this Python for its PyTorch, past the PYTHONPATH by which pip hides it from a build."""
    hidden = "pip-build-env-" in os.environ.get("PYTHONPATH", "")
    variables = {"PYTHONPATH": "", "PYTHONNOUSERSITE": ""} if hidden else {}
    variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    answer = run(sys.executable, "-c", ASK_TORCH, cwd=ROOT, **variables).splitlines()
    return json.loads(answer[-1]) if answer else None


TORCH = find_torch()


def check_needs() -> None:
    """Names all that is missing at once, before anything is compiled."""
    tools = {"patchelf": "patchelf (0.18 or later, also from PyPI)", "strip": "binutils"}
    modules: dict[str, str] = {}
    if not GIVEN_TREE:
        tools |= {os.environ.get("CC", "cc").split()[0]: "gcc", "make": "make"}
        tools |= {"pkg-config": "pkgconf"}
        modules |= {"inih": "libinih-dev", "jansson": "libjansson-dev"}
        if not (ROOT / "configure").exists():
            tools |= {"autoreconf": "autoconf", "automake": "automake"}
        if not any(re.match("--with(out)?-ucx", option) for option in OPTIONS):
            modules["ucx"] = "libucx-dev (or, for one machine only, TUTTI_CONFIGURE=--without-ucx)"
    if TORCH:
        tools[os.environ.get("CXX", "c++").split()[0]] = "g++"
    missing = [package for tool, package in tools.items() if not shutil.which(tool, path=PATH)]
    pkg_config = shutil.which("pkg-config", path=PATH)
    for module, package in modules.items():
        if not pkg_config or subprocess.run([pkg_config, "--exists", module]).returncode:
            missing.append(package)
    if TORCH and not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("python3-dev")
    if missing:
        sys.exit(f"Tutti's build needs these, by their names in Debian: {', '.join(missing)}")
    if TORCH and tuple(map(int, TORCH["version"].split(".")[:2])) < OLDEST_TORCH:
        sys.exit(f"Tutti's backend needs PyTorch 2.10 or later, not {TORCH['version']}")


def build_library(tree: Path) -> Path:
    if not (ROOT / "configure").exists():
        run("sh", ROOT / "autogen.sh")
    if (ROOT / "config.status").exists():  # Configured in place, which rules out any other tree.
        tree = ROOT
    else:
        tree.mkdir(parents=True, exist_ok=True)
        options = ["--without-gtest", "--without-pmix", "--without-man", "CFLAGS=-O2"]
        options += OPTIONS if "--without-ucx" in OPTIONS else ["--with-ucx", *OPTIONS]
        print(run("sh", ROOT / "configure", "-q", *options, cwd=tree))
    run("make", f"-j{len(os.sched_getaffinity(0))}", cwd=tree)
    return tree


def copy_binary(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    run("strip", "--strip-debug", "-o", target, source)
    return target


def copy_library(tree: Path, package: Path) -> list[Path]:
    sources = [*tree.glob("lib/ucc/*.so"), *tree.glob("lib/tutti/lib*.so*")]
    sources += [tree / "bin" / name for name in PROGRAMS]
    copies = [copy_binary(tree / "lib" / THEIRS, package / "lib" / OURS)]
    for source in sources:
        if not source.is_symlink():
            copies.append(copy_binary(source, package / source.relative_to(tree)))
    shutil.copy(ROOT / "tools/trace/ucc_trace", package / "bin")
    for nccl in package.glob("lib/tutti/libnccl.so.2"):  # A wheel cannot hold its link.
        run("patchelf", "--remove-needed", "libnccl.so", nccl)
    return copies


def carry_dependencies(binaries: list[Path], lib: Path) -> None:
    """Copies in the libraries that these need. They keep their names, so that a process has one
    UCX: its MPI's, if that comes first."""
    listed = run("ldd", *binaries)
    carried = []
    for name, path in dict(re.findall(r"^\t(\S+) => (/.*) \(0x", listed, re.MULTILINE)).items():
        if name in (THEIRS, OURS) or LEFT_TO_THE_SYSTEM.match(name):
            continue
        carried.append(copy_binary(Path(path), lib / name))
        if name.startswith("libucs."):  # UCX loads its transports from a folder beside it.
            for module in Path(path).parent.glob("ucx/*.so.0"):
                carried.append(copy_binary(module, lib / "ucx" / module.name))
    for binary in carried:
        run("patchelf", "--set-rpath", "$ORIGIN:$ORIGIN/..", binary)
    run("patchelf", "--set-rpath", "$ORIGIN", lib / OURS)


def make_private(library: Path, users: list[Path]) -> None:
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    with tempfile.NamedTemporaryFile("w") as names:
        names.writelines(f"{name} {SYMBOL_PREFIX}{name}\n" for name in symbols)
        names.flush()
        run("patchelf", "--rename-dynamic-symbols", names.name, *users)
    run("patchelf", "--replace-needed", THEIRS, OURS, *users)
    run("patchelf", "--set-soname", OURS, library)


class BuildWithLibrary(build_ext):
    def run(self) -> None:
        check_needs()
        tree = Path(GIVEN_TREE or build_library(Path(self.build_temp).resolve() / "library"))
        package = Path(self.get_ext_fullpath("tutti_torch._backend")).parent
        for old in ("lib", "bin"):
            shutil.rmtree(package / old, ignore_errors=True)
        for stale in *package.glob("_backend*"), *package.glob("torch_version"):
            stale.unlink()
        for extension in self.extensions or []:
            extension.extra_objects = [str(tree / "lib" / THEIRS)]
        super().run()
        binaries = copy_library(tree, package)
        make_private(package / "lib" / OURS, [*package.glob("_backend*"), *binaries])
        carry_dependencies(binaries, package / "lib")
        if TORCH:
            (package / "torch_version").write_text(TORCH["version"])


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


def backend(torch: dict[str, Any]) -> Extension:
    flags = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"]
    flags += ["-Wno-missing-field-initializers", "-Wno-unused-parameter"]
    return Extension(
        "tutti_torch._backend",
        ["python/src/module.cc"],
        # As system folders they would follow a conda Python's, which may hold another PyTorch.
        include_dirs=["src", *torch["headers"]],
        library_dirs=torch["libraries"],
        libraries=["c10", "torch_cpu"],
        extra_compile_args=flags,
        # Through torch_python a weak symbol reaches torch_cuda, in a PyTorch that has it.
        extra_link_args=["-Wl,-rpath,$ORIGIN/lib", "-Wl,--no-as-needed", "-ltorch_python"],
    )


version = re.search(r"AC_INIT\(\[Tutti\], \[(.*?)\]", (ROOT / "configure.ac").read_text())
assert version, "configure.ac gives no version"
entry_points = {
    "console_scripts": [f"{name}=tutti_torch._tools:run" for name in [*PROGRAMS, "ucc_trace"]],
    "torch.backends": ["tutti=tutti_torch:start"],
    "torch.distributed.backends": ["tutti=tutti_torch:register", "tutti_cuda=tutti_torch:register"],
}

setup(
    version=version[1],
    install_requires=[f"torch=={TORCH['version']}"] if TORCH else [],
    entry_points=entry_points,
    ext_modules=[backend(TORCH)] if TORCH else [],
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildWithLibrary},
    options={"build": {"build_base": "build-wheel"}},  # build/ is the library's own tree.
)
