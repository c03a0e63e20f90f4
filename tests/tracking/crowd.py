"""crowd.py URI FOLDER...: logs the folders at once, a process each, and prints the exit codes.

One more process logs the first folder, and kills itself midway. Forking after the import starts them all together.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from pipeline.tracking import log_sweep
from pipeline.tracking.database import empty_database
from pipeline.tracking.library import load_mlflow


def log(uri, folder, views_ready=lambda: None):
    log_sweep(json.loads(Path(folder, "results.json").read_text()), Path(folder), uri, "shared", views_ready)


if __name__ == "__main__":
    load_mlflow()
    empty_database()
    uri, *folders = sys.argv[1:]
    tasks = [(uri, folders[0], lambda: os.kill(os.getpid(), signal.SIGKILL)), *((uri, folder) for folder in folders)]
    processes = [multiprocessing.get_context("fork").Process(target=log, args=task) for task in tasks]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    print(json.dumps([process.exitcode for process in processes]))
