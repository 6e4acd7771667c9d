import os
import signal


def main(report):
    with report.check("before"):
        pass
    with report.check("a bad address"):
        os.kill(os.getpid(), signal.SIGSEGV)
