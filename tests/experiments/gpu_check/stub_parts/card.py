import os


def main(report):
    with report.check("it starts"):
        names = ("XLA_FLAGS", "JAX_PLATFORMS")
        report.note(device="A card", jax="1.2.3", **{name: os.environ[name] for name in names})
