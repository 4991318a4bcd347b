"""`python -m ds_xpu.patches module:Class.method ...` prints fingerprints, ready to paste."""

import argparse

from ds_xpu.patches.frame.upstream import fingerprint

parser = argparse.ArgumentParser(description="Print the fingerprints of installed code.")
parser.add_argument("names", nargs="+", metavar="module:Class.method")
for name in parser.parse_args().names:
    try:
        print(f'"{name}": "{fingerprint(name)}",')
    except LookupError as error:
        parser.error(str(error))
