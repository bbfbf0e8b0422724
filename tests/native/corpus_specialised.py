"""Runs `tests/corpus/check.py` with every program specialised before its first call, which no case does on its own.

python tests/native/corpus_specialised.py native [--grad] [FILE ...]
"""

import runpy
import sys
from pathlib import Path
from unittest import mock

from anabranch.backends.native import Runner


def always_specialised():
    call = Runner.__call__

    def specialised(self, inputs, *rest, **options):
        if not self.versions:
            self.specialise(inputs)
        return call(self, inputs, *rest, **options)

    return mock.patch.object(Runner, "__call__", specialised)


if __name__ == "__main__":
    corpus = Path(__file__).parents[1] / "corpus"
    sys.path.insert(0, str(corpus))
    with always_specialised():
        runpy.run_path(str(corpus / "check.py"), run_name="__main__")
