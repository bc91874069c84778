"""Builds the wheel tutti-torch: the PyTorch backend, with a private copy of the library.

TUTTI_BUILD names a finished build tree to take the library from. Without it, one is built here.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch.distributed
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
TORCH = torch.__version__.partition("+")[0]
# A process may hold UCC, or another Tutti. So this copy shares neither file name nor symbols.
THEIRS, OURS, SYMBOL_PREFIX = "libucc.so.1", "libtutti_torch.so", "tutti_torch_"
# Before the entry point for c10d backends, only the one for devices was there.
LAZY = hasattr(torch.distributed.Backend, "_ensure_backend_registered")


def run(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_library(tree: Path) -> Path:
    if not (ROOT / "configure").exists():
        run("sh", ROOT / "autogen.sh")
    if (ROOT / "config.status").exists():  # Configured in place, which rules out any other tree.
        tree = ROOT
    else:
        tree.mkdir(parents=True, exist_ok=True)
        run("sh", ROOT / "configure", "--without-gtest", "--without-pmix", "CFLAGS=-O2", cwd=tree)
    run("make", f"-j{len(os.sched_getaffinity(0))}", cwd=tree)
    return tree


def copy_library(tree: Path, package: Path) -> list[Path]:
    plugins = [path.relative_to(tree) for path in tree.glob("lib/ucc/*.so")]
    places = {path: path for path in [*plugins, Path("bin/ucc_info")]}
    places[Path("lib", THEIRS)] = Path("lib", OURS)
    for source, target in places.items():
        (package / target).parent.mkdir(parents=True, exist_ok=True)
        run("strip", "--strip-debug", "-o", package / target, tree / source)
    return [package / target for target in places.values()]


def make_private(library: Path, users: list[Path]) -> None:
    symbols = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    with tempfile.NamedTemporaryFile("w") as names:
        names.writelines(f"{name} {SYMBOL_PREFIX}{name}\n" for name in symbols)
        names.flush()
        run("patchelf", "--rename-dynamic-symbols", names.name, *users)
    run("patchelf", "--replace-needed", THEIRS, OURS, *users)
    run("patchelf", "--set-soname", OURS, library)


class BuildWithLibrary(build_ext):
    def build_extension(self, extension: Extension) -> None:
        given = os.environ.get("TUTTI_BUILD")
        tree = Path(given) if given else build_library(Path(self.build_temp).resolve() / "library")
        module = Path(self.get_ext_fullpath(extension.name))
        for old in ("lib", "bin"):
            shutil.rmtree(module.parent / old, ignore_errors=True)
        extension.extra_objects = [str(tree / "lib" / THEIRS)]
        self.force = True  # The module of an earlier build has been renamed already.
        super().build_extension(extension)
        make_private(module.parent / "lib" / OURS, [module, *copy_library(tree, module.parent)])
        (module.parent / "torch_version").write_text(TORCH)


flags = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"]
flags += ["-Wno-missing-field-initializers", "-Wno-unused-parameter"]
version = re.search(r"AC_INIT\(\[Tutti\], \[(.*?)\]", (ROOT / "configure.ac").read_text())
assert version, "configure.ac gives no version"

setup(
    version=version[1],
    install_requires=[f"torch=={TORCH}"],
    entry_points={
        "torch.distributed.backends" if LAZY else "torch.backends": ["tutti=tutti_torch:register"]
    },
    ext_modules=[
        Extension(
            "tutti_torch._backend",
            ["python/src/module.cc"],
            # As system folders they would follow a conda Python's, which may hold another PyTorch.
            include_dirs=["src", *cpp_extension.include_paths()],
            library_dirs=cpp_extension.library_paths(),
            libraries=["c10", "torch_cpu"],
            extra_compile_args=flags,
            # Through torch_python a weak symbol reaches torch_cuda, in a PyTorch that has it.
            extra_link_args=["-Wl,-rpath,$ORIGIN/lib", "-Wl,--no-as-needed", "-ltorch_python"],
        )
    ],
    cmdclass={"build_ext": BuildWithLibrary},
    options={"build": {"build_base": "build-wheel"}},  # build/ is the library's own tree.
)
