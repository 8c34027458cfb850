"""`python -m nibblesmith calibrate MODEL --text FILE --out FILE`."""

import sys

if sys.argv[1:2] != ["calibrate"]:
    print("usage: python -m nibblesmith calibrate --help", file=sys.stderr)
    sys.exit(2)

from .calibration import main

main(sys.argv[2:])
