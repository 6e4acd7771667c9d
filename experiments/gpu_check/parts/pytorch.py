"""Times the benchmarks as one would write them in PyTorch, in a process that JAX does not share."""

import importlib.util

from experiments.gpu_check.report import Report, require


def main(report: Report) -> None:
    if importlib.util.find_spec("torch") is None:
        report.skip("PyTorch is not installed")
        return
    import torch

    from experiments.gpu_check.torch_peer import Peer

    report.note(torch=torch.__version__, cuda=torch.version.cuda)
    if not report.toy:
        if torch.version.cuda is None:
            report.skip("this PyTorch was built without CUDA")
            return
        require(torch.cuda.is_available(), "PyTorch was built for CUDA, but finds no GPU")
        report.note(device=torch.cuda.get_device_name())
    peer = Peer(report)
    for work in (peer.ceilings, peer.cache, peer.assign, peer.lloyd, peer.table, peer.decoder):
        with report.check(work.__name__):
            work()
