"""Find a program on PATH, or else install it from conda-forge into .tools/."""

import asyncio
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

TOOLS = Path(__file__).parents[3] / ".tools"
PACKAGES = {"mongod": "mongodb 8.0.*", "node": "nodejs >=26", "npm": "nodejs >=26"}


def find_program(name):
    """The path of mongod, node or npm."""
    if path := shutil.which(name):
        return Path(path)
    spec = PACKAGES[name]
    return (
        ensure_installed(
            spec.split()[0], lambda directory: _install_from_conda_forge(spec, directory)
        )
        / "bin"
        / name
    )


def ensure_installed(name, install):
    """Return .tools/NAME, which `install(directory)` fills once across all processes."""
    directory = TOOLS / name
    done = directory / ".installed"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(TOOLS / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            install(directory)
            done.touch()
    return directory


@contextmanager
def run_process(command, **options):
    """A child process that ends with the block."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_server(command, **options):
    """Run a server that prints its URL once it listens and ends when its input closes."""
    with run_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:
        url = process.stdout.readline().strip()
        if not url:
            raise RuntimeError(f"{command} ended with code {process.wait()} before it listened.")
        yield url


def _install_from_conda_forge(spec, directory):
    from rattler import VirtualPackage, install, solve  # slow to import, and rarely needed

    async def install_packages():
        packages = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
        await install(packages, target_prefix=directory, show_progress=False)

    # In a thread, because a browser test may already have an event loop running in this one.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, install_packages()).result()
