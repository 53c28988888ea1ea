"""The main loop of the two fuzzers."""

import random
import sys
import traceback
from collections import Counter


def run_seeds(check, names, count, first=0):
    """Counts what check(name, generator) returns for each seed, and exits with 1 if any raised."""
    endings = Counter()
    for seed in range(first, first + count):
        try:
            endings[check(name := names[seed % len(names)], random.Random(seed))] += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            endings["failed"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}, {name}: {error!r} at {place.filename}:{place.lineno}", flush=True)
    print(dict(endings))
    sys.exit("failed" in endings)
