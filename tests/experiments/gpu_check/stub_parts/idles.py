def main(report):
    pass
