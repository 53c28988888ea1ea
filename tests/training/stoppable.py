"""The command, with a line added to the file `finished` for each step that it finishes."""

import sys

from fastseq.cli import main
from fastseq.training.report import Report

usual_step = Report.step


def step(report, *arguments):
    with open("finished", "a") as file:
        print(report._progress.step, file=file)
    usual_step(report, *arguments)


if __name__ == "__main__":
    Report.step = step
    sys.exit(main())
