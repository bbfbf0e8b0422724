"""Runs `tests/corpus/check.py` with every program specialised before its first call, which no case does on its own.

python tests/native/corpus_specialised.py native [--grad] [FILE ...]
"""

import runpy
import sys
from pathlib import Path

from anabranch.backends.native import Runner

if __name__ == "__main__":
    call = Runner.__call__

    def specialised(self, inputs, *rest, **options):
        if not self.versions:
            self.specialise(inputs)
        return call(self, inputs, *rest, **options)

    Runner.__call__ = specialised
    corpus = Path(__file__).parents[1] / "corpus"
    sys.path.insert(0, str(corpus))
    runpy.run_path(str(corpus / "check.py"), run_name="__main__")
