def main(report):
    report.skip("there is no peer")
