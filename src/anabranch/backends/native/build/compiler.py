"""Finding the C compiler, and running it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from anabranch import background, forks
from anabranch.errors import BackendError, BuildError

# Contraction stays off so that each operation rounds as it does in eager PyTorch; kernels fuse where they mean to.
LANGUAGE_FLAGS = "-std=gnu11 -fwrapv -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=off".split()
# Control code stores words one by one, and a load of two of them as a vector would have to wait for both.
_TUNING_FLAGS = ["-fno-tree-slp-vectorize", "-fPIC", "-pipe", "-pthread", "-g0"]
# Passes of GCC that take a quarter of its time, and gain little on code that is vectorised by hand or only makes calls.
_SLOW_PASSES = "tree-vrp thread-jumps rerun-cse-after-loop cse-follow-jumps gcse tree-pta dse tree-bit-ccp tree-reassoc"
# The runtime needs POSIX, words of 64 bits, and the low byte first.
IS_SUPPORTED = forks.IS_AVAILABLE and sys.platform != "win32" and sys.maxsize > 2**32 and sys.byteorder == "little"
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "isa")


class NoCompilerError(BackendError):
    """This machine has no C compiler that Anabranch can run."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    flags: tuple[str, ...]  # For compiling and for linking.
    identity: str  # All that decides the machine code, apart from the source.
    baseline_flags: tuple[str, ...]  # They shorten a build.

    def run(self, arguments: list[str], folder: Path) -> None:
        """Compile or link in a folder. Raises OSError if it is the folder's fault, and else `BuildError`."""
        command = [*self.command, *arguments, *self.flags]
        status, output = _execute(command, folder)
        if status and ("No space left" in output or "quota exceeded" in output):
            raise OSError(f"no space left in {folder}")
        if status:
            ending = f"was killed by signal {-status}" if status < 0 else "failed"
            raise BuildError(f"the C compiler {ending}: {shlex.join(command)}\n{output[:4000]}")


def _execute(command: list[str], folder: Path | None = None) -> tuple[int, str]:
    """The exit status, and all that the command wrote."""
    environment = {**os.environ, "LC_ALL": "C", **({"TMPDIR": str(folder)} if folder else {})}
    environment.pop("LD_PRELOAD", None)  # A sanitizer that Python runs under would report on the compiler.
    is_aside = background.is_current()  # Then it gives way to the user's threads, and Ctrl-C does not reach it.
    # A child that inherited the writing end of a pipe would keep its reader waiting for as long as it lived.
    with forks.no_fork:
        process = subprocess.Popen(
            ["nice", *command] if is_aside and shutil.which("nice") else command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0 if is_aside else None,
        )
    with process, background.ending_at_exit(process.pid) if is_aside else contextlib.nullcontext():
        try:
            output, _ = process.communicate()
        finally:
            process.kill()
    return process.returncode, output.decode(errors="replace")


def find() -> Compiler:
    """`CC`, else the first of cc, gcc and clang, else the ziglang package. `ANABRANCH_CFLAGS` adds flags."""
    if not IS_SUPPORTED:
        raise NoCompilerError("native code needs a 64-bit little-endian POSIX system, such as Linux or macOS")
    return _find(*(os.environ.get(name, "") for name in ("CC", "ANABRANCH_CFLAGS", "PATH")))


@functools.cache
def _find(chosen: str, extra: str, path: str) -> Compiler:
    """`path` is only part of the cache's key, so that another PATH gets another search."""
    try:
        command, extra_flags = shlex.split(chosen) or _default_command(), shlex.split(extra)
    except ValueError as error:
        raise BuildError(f"CC or ANABRANCH_CFLAGS is not a well-formed command line: {error}") from None
    program = shutil.which(command[0])
    if program is None:
        raise NoCompilerError(f"there is no C compiler: CC names {command[0]!r}, which is not a program")
    command[0] = os.path.abspath(program)
    try:
        status, version = _execute([*command, "--version"])
    except OSError as error:
        raise NoCompilerError(f"there is no C compiler that works: {error}") from None
    if status < 0:
        raise BuildError(f"the C compiler was killed by signal {-status}: {shlex.join(command)} --version")
    if status:
        raise NoCompilerError(f"there is no C compiler that works: {shlex.join(command)} fails: {version[:400]}")
    chooses_target = any(flag.startswith(("-march=", "-mcpu=")) for flag in extra_flags)
    flags = (*LANGUAGE_FLAGS, *_TUNING_FLAGS, *([] if chooses_target else _host_flags()), *extra_flags)
    quicker = tuple(f"-fno-{name}" for name in _SLOW_PASSES.split() if "Free Software Foundation" in version)
    return Compiler(tuple(command), flags, repr((command, version, flags, quicker, _processor())), quicker)


def _host_flags() -> list[str]:
    """Apple's Arm compilers aim at Apple's processors anyway, and older ones refuse to be told so."""
    machine = platform.machine().lower()
    return {"x86_64": ["-march=native"], "amd64": ["-march=native"], "aarch64": ["-mcpu=native"]}.get(machine, [])


def _default_command() -> list[str]:
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise NoCompilerError("there is no C compiler: install GCC or Clang, set CC, or run `pip install ziglang`")


def _processor() -> list[str]:
    """What tells this processor's instructions from another's, since machines may share a home folder."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            first = file.read(16384).partition("\n\n")[0]
    except OSError:
        first = ""
    fields = [line for line in first.splitlines() if line.partition(":")[0].strip() in _CPU_FIELDS]
    return [sys.platform, platform.machine(), *(fields or [platform.node()])]
