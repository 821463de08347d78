"""The ``allfold`` command."""

import signal
import sys

from allfold import _native


def main() -> int:
    # Python's handler would only note the signal, for code that runs after the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main([sys.executable, "-m", "allfold"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
