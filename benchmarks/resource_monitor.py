"""Wall time, CPU time and peak memory of a command together with all its child processes."""

import resource
import subprocess
import threading
import time
from contextlib import suppress

import psutil

SAMPLE_SECONDS = 0.1


def measure_commands(commands, *, cwd, env):
    """Run the commands one after another. Memory is the largest sampled sum of resident sets."""
    samples, exit_codes, output = [0], [], ""
    started, cpu_before = time.perf_counter(), _get_child_cpu_seconds()
    for command in commands:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=cwd, env=env, **pipes) as process:
            root = psutil.Process(process.pid)
            threading.Thread(target=_sample_memory, args=(root, samples), daemon=True).start()
            output += process.communicate()[0]
        exit_codes.append(process.returncode)
    return {
        "wallSeconds": round(time.perf_counter() - started, 2),
        "cpuSeconds": round(_get_child_cpu_seconds() - cpu_before, 2),
        "peakMegabytes": round(max(samples) / 1e6),
        "exitCodes": exit_codes,
        "output": output[-4000:],
    }


def _sample_memory(root, samples):
    while root.is_running():
        with suppress(psutil.Error):  # A process ended during the sample.
            samples.append(sum(p.memory_info().rss for p in (root, *root.children(recursive=True))))
        time.sleep(SAMPLE_SECONDS)


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
