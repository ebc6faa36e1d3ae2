SETTINGS = {}


def run() -> None:
    pass
