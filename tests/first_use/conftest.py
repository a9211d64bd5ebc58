import json
import subprocess
import sys
import types

import pytest
import stand_in
from compilers import HERE


class Machine:
    """A machine with stand-in GPUs and no records, on which a test runs a user's commands."""

    def __init__(self, folder, variables=(), settings=(), **options):
        self.log, self.folder = folder / "log", folder / "records"
        options = {"favours": "cuda", "settings": {"trial steps": 16, **dict(settings)}} | options
        self.environment = stand_in.environment(**options) | dict(variables)
        self.environment |= {"JAXRNN_CACHE_DIR": str(self.folder), "STAND_IN_LOG": str(self.log)}
        self.environment["STAND_IN_LOCKS"] = str(folder)
        self.environment["PYTHONPATH"] += f":{HERE}:{HERE.parents[1]}"
        del self.environment["JAXRNN_TUNE"]

    def python(self, *arguments, status=0):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=900
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def user(self, *programs, **settings):
        """Runs programs of `user.py`, and returns its report."""
        output = self.python(HERE / "user.py", json.dumps(settings), *programs).stdout
        return types.SimpleNamespace(**json.loads(output.splitlines()[-1]))

    def logged(self, verb, *processes):
        """Returns what the driver saw those processes open or launch."""
        lines = (line.split(" ", 2) for line in self.log.read_text().splitlines())
        return {what for who, did, what in lines if did == verb and int(who) in processes}

    def records(self):
        return [json.loads(path.read_text()) for path in self.folder.glob("*.json")]


@pytest.fixture
def machine(tmp_path):
    """Makes machines that share their records. It takes the options of `stand_in.environment`."""
    return lambda **options: Machine(tmp_path, **options)
