"""Counts the files and functions of fastseq that one forward and backward pass of a Llama enter.

python -m tools.count_step [--list]
"""

import sys
from pathlib import Path
from types import FrameType

import numpy as np

import fastseq

PACKAGE = Path(fastseq.__path__[0])


def main() -> None:
    model = fastseq.Llama(100, d_model=64, n_heads=4, n_layers=2, d_ff=128)
    ids = np.random.randint(100, size=(2, 9))
    entered = set()

    def step() -> None:
        model.forward(ids[:, :-1], ids[:, 1:])
        model.backward()

    def note(frame: FrameType, event: str, argument: object) -> None:
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(PACKAGE):
            entered.add((str(path.relative_to(PACKAGE)), frame.f_code.co_qualname))

    step()  # the first one also imports modules and fills caches
    sys.setprofile(note)
    step()
    sys.setprofile(None)
    if "--list" in sys.argv:
        print(*sorted(f"{file} {function}" for file, function in entered), sep="\n")
    print(f"{len({file for file, _ in entered})} files and {len(entered)} functions")


if __name__ == "__main__":
    main()
