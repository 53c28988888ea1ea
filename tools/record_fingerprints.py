"""Records the fingerprints by which `fastseq run` knows the book's definitions.

python tools/record_fingerprints.py JAPANESE_CHECKOUT KOREAN_CHECKOUT
"""

import ast
import json
import sys
from pathlib import Path

from fastseq.book.runner.fingerprints import FINGERPRINTS_FILE, MODULE_OF, fingerprint


def fingerprint_in(checkout: str, name: str) -> str:
    tree = ast.parse(Path(checkout, *MODULE_OF[name].split(".")).with_suffix(".py").read_bytes())
    (definition,) = (node for node in tree.body if getattr(node, "name", None) == name)
    return fingerprint(definition)


def main(japanese: str, korean: str) -> None:
    rows = []
    for name in MODULE_OF:
        editions = {"japanese": fingerprint_in(japanese, name)}
        if (other := fingerprint_in(korean, name)) != editions["japanese"]:
            editions["korean"] = other
        rows.append(f'  "{name}": {json.dumps(editions)}')
    FINGERPRINTS_FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
