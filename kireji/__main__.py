"""The installed `kireji` command, and `python -m kireji`."""

import os
import signal


def main() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(143))  # As in run.py, before the slow imports.
    from kireji import cli

    cli.main()


if __name__ == "__main__":
    main()
