import os
import socket
import subprocess
import sys
from pathlib import Path


def test_every_operation_works_across_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, "-W", "error", "-m", "ops.rank", address, str(rank)]
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        for process in ranks:
            process.wait(120)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        print(*(log.read_text() for log in logs), sep="\n")
    assert [process.returncode for process in ranks] == [0, 0]
    assert all("all checks passed" in log.read_text() for log in logs)
