import subprocess
import sys

import psutil
import pytest
from fleet.commands import is_alive, until

from drod._utils.processes import ChildProcess

SLEEP = "import time; time.sleep(600)"
WITH_A_CHILD = (
    f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {SLEEP!r}]); print(); {SLEEP}"
)
PARENT = (
    "import sys; from drod._utils.processes import ChildProcess; "
    f"child = ChildProcess([sys.executable, '-u', '-c', {WITH_A_CHILD!r}], {{}}); print(); {SLEEP}"
)


def test_a_child_and_its_own_children_end_when_the_parent_is_killed():
    with subprocess.Popen([sys.executable, "-u", "-c", PARENT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.stdout.readline()
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(descendants) >= 3  # the child, its child and the watchdog
    until(lambda: not any(map(is_alive, descendants)))


@pytest.mark.parametrize("status", [0, 3])
def test_a_child_gets_its_environment_and_keeps_its_status(status):
    program = "import os; os._exit(int(os.environ['STATUS']))"
    with ChildProcess([sys.executable, "-c", program], {"STATUS": str(status)}) as child:
        assert child.process.wait() == status
