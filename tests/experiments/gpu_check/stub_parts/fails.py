def main(report):
    with report.check("wrong"):
        raise ValueError("1 is not 2")
    with report.check("after"):
        pass
