"""Runs programs that use other people's libraries under `strict=True`, beside eager.

    python tests/suites/libraries.py [-k generate,timm] [-v]

Each must agree with eager on every call, and replay. A library that is missing is an error:
`make test-libraries` installs them all.
"""

import contextlib
import importlib
import sys

import watching
from library_cases import CASES


def main():
    options = watching.parser_for(__doc__).parse_args()

    def cases():
        for case in CASES:
            if case.name.startswith(tuple(options.k.split(","))):
                # Imported once, before the forks. The case itself reports what is missing.
                for module in case.needs:
                    with contextlib.suppress(ImportError):
                        importlib.import_module(module)
                yield case.name, case.run, case.watched

    return int(not watching.all_passed(watching.run_table(cases(), options)))


if __name__ == "__main__":
    sys.exit(main())
