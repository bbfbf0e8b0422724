"""The `anabranch` command. Only what reads Python source imports PyTorch."""

from __future__ import annotations

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence

from anabranch import __version__
from anabranch.cli import commands
from anabranch.cli.inputs import UsageError
from anabranch.errors import Error

_TARGET = "a saved program (model.abp), or a function or module (file.py:name, package.module:name)"
_INPUTS = """inputs, in the order of the parameters or as NAME=INPUT:
  x.npy                     one array
  x.npz, x.safetensors      several arrays, named after the parameters
  3, -1e-3, True, "'text'"  a Python literal, in which inf and nan are numbers
"""
_EXAMPLES = f"""{_INPUTS}  "float32[batch,3,?]"      a tensor's dtype and shape: named, fixed and free sizes
"""
_NEGATIVE_NUMBER = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)  # argparse would take -2e0 for an option.
_MISSING = {
    "torch": "reading Python source needs PyTorch, which is not installed",
    "safetensors": "a .safetensors file needs a package that is not installed\nhint: pip install safetensors",
}
_EXIT_CODES = (
    "exit codes: 0 done; 1 the program, its capture or its export failed; 2 a wrong command line or input file"
)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        "anabranch", description="Run, export and inspect PyTorch code compiled to one graph.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"anabranch {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
        made = choices.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        made.add_argument("--traceback", action="store_true", help="show the Python traceback of an error")
        made._negative_number_matcher = _NEGATIVE_NUMBER
        made.set_defaults(command=getattr(commands, name))
        return made

    def on_target(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        made = command(name, summary, f"{_EXAMPLES}\nexample:\n  anabranch {name} {example}")
        made.add_argument("target", metavar="TARGET", help=_TARGET)
        made.add_argument("inputs", metavar="INPUT", nargs="*", help="example arguments, for a function or module")
        made.add_argument("--example", metavar="NAME", help="a tuple of arguments, or a function giving one, beside it")
        return made

    run = command(
        "run", "run a saved program", f"{_INPUTS}\nexample:\n  anabranch run model.abp x.npy steps=5 -o y.npz"
    )
    run.add_argument("program", metavar="PROGRAM", help="an .abp file")
    run.add_argument("inputs", metavar="INPUT", nargs="*", help="the arguments")
    run.add_argument("-o", "--output", metavar="FILE", help="write the result to an .npy, .npz or .safetensors file")
    run.add_argument("--backend", choices=("auto", "native", "torch"), default="auto")

    export = on_target("export", "write a program as .abp, ONNX or C", 'model.py:net "float32[batch,8]" -o net.onnx')
    export.add_argument(
        "-o", "--output", metavar="PATH", required=True, help="an .abp or .onnx file, or a folder for C"
    )
    export.add_argument("--format", choices=("abp", "onnx", "c"), help="by default the output's name decides")

    show = on_target("show", "print a program's graph, or draw it", "model.abp --html graph.html")
    views = show.add_mutually_exclusive_group()
    views.add_argument("--html", metavar="FILE", help="write the picture of the graph to this file")
    views.add_argument("--loops", action="store_true", help="print the loop IR, from which the C is made")
    views.add_argument("--code", action="store_true", help="print the generated C")
    views.add_argument("--schedule", action="store_true", help="print the tasks and why each waits")

    on_target("explain", "annotate the source with what capture did", "solver.py:solve a.npy b.npy")

    cache = command("cache", "show or clear the cache of compiled code")
    cache.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    return parser, dict(choices.choices)


def _message(error: Exception) -> str:
    if isinstance(error, (Error, UsageError)):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ModuleNotFoundError) and (package := str(error.name).partition(".")[0]) in _MISSING:
        return _MISSING[package]
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and give its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, parsers = _parser()
    # Only a command's own parser lets options stand between its inputs.
    known = words and words[0] in parsers
    options = parsers[words[0]].parse_intermixed_args(words[1:]) if known else parser.parse_args(words)
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.traceback:
            traceback.print_exc()
        print(f"anabranch: error: {_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0
