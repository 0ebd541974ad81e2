"""Workers of the open block that switch as often as Python allows, so that races show."""

import sys
import threading
from contextvars import copy_context


def run_threads(*targets):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=copy_context().run, args=[each]) for each in targets]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
