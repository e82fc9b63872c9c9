"""Kireji's command line. `python run.py --help` lists the commands."""

import os
import signal

if __name__ == "__main__":
    # Before any other import: Slurm's warning must end a job with the status that has it requeued.
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(143))
    from kireji.cli import main

    main()
