"""Records what the book's own code gives on tests/book/parity_cases.py.

python -m tools.record_book_results JAPANESE_CHECKOUT
"""

import json
import sys

from tests.book.parity_cases import CASES, digests, the_book
from tests.helpers import FIXTURES

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    book = the_book(sys.argv[1])
    rows = [f'  "{name}": {json.dumps(digests(case, book))}' for name, case in CASES.items()]
    (FIXTURES / "book_cases.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
