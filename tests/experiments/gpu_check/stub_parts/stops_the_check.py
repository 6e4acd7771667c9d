import os
import signal
import time


def main(report):
    with report.check("interrupted"):
        report.note(pid=os.getpid())
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
