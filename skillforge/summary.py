"""`python -m skillforge.summary OUT ROW... [ROW:BASELINE...]` prints a recipe's closing table."""

import sys
from pathlib import Path

from skillforge.reporting.closing_table import summarise

if __name__ == "__main__":
    summarise(Path(sys.argv[1]), sys.argv[2:])
