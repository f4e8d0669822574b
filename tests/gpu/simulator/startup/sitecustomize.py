"""Python imports this as it starts, because `simulate.py` puts this folder on its path."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from gpu import simulator  # noqa: E402

simulator.start()
