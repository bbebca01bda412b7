"""Drives CMake. The build is described in CMakeLists.txt, the metadata in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def torch_headers() -> Path | None:
    # pip's build isolation hides the user's packages from imports, but not their folders.
    folders = [*sys.path, sysconfig.get_path("platlib")]
    candidates = (Path(folder, "torch", "include") for folder in folders)
    return next((found for found in candidates if found.is_dir()), None)


class CMakeBuild(build_ext):
    def run(self) -> None:
        build = Path(self.build_temp).resolve()
        destination = ROOT if self.inplace else Path(self.build_lib).resolve()
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DTORCH_INCLUDE_DIR={torch_headers()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # The cache may name tools of an earlier, isolated build. Object files are kept.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        for arguments in (
            ["-G", "Ninja", "-S", ROOT, "-B", build, *options],
            ["--build", build],
            ["--install", build, "--strip", "--prefix", destination],
        ):
            subprocess.run(["cmake", *arguments], check=True)


setup(
    ext_modules=[Extension("szmod_ext._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=[] if torch_headers() else ["torch>=2.15"],
)
