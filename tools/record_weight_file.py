"""Stores weights, and the results that they give, for new entries of tests/models/catalog.py.

python -m tools.record_weight_file NAME...
"""

import json
import sys

import numpy as np

from tests.models.catalog import FAMILIES, STORED, drawn_digest, stored_results


def main() -> None:
    path = STORED / "results.json"
    results = json.loads(path.read_bytes())
    for name in sys.argv[1:]:
        if name in results:
            sys.exit(f"{name} is recorded already, and what users stored has to go on giving those results")
        family = FAMILIES[name]
        np.random.seed(0)
        drawn = drawn_digest(family.make())
        model = family.model()
        model.save_params(STORED / f"{name}.safetensors")
        results[name] = {"drawn": drawn, **stored_results(model, family)}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 6))
    lines = [f" {json.dumps(name)}: {json.dumps(result)}" for name, result in rounded.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
