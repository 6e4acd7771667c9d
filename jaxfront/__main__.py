"""`python -m jaxfront`, which also works from a source tree that is not installed."""

import sys

from jaxfront.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
