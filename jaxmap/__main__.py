"""``python -m jaxmap``."""

import sys

from jaxmap.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
