"""The `moeq` program, and `python -m moeq`, which is how torchrun starts it."""

import atexit
import gc

from moeq import cli


def main() -> None:
    """Run the command line as a process of its own, with fewer searches of all its objects for cycles.

    Python makes several while modules are imported, and more as it exits. With torch they take over a second.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    cli.main()


if __name__ == "__main__":
    main()
