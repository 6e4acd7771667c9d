import subprocess
import sys
import time

# It ignores the signal that asks for its stack, and says when it has come that far.
_STUBBORN = "import signal, time; signal.signal(signal.SIGABRT, signal.SIG_IGN); print(); time.sleep(600)"


def main(report):
    with report.check("before"):
        child = subprocess.Popen([sys.executable, "-c", _STUBBORN], stdout=subprocess.PIPE)
        child.stdout.readline()
        report.note(child=child.pid)
    with report.check("for ever"):
        print("waiting", child.pid)
        time.sleep(600)
