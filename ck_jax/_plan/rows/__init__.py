"""Plans for programs over rows."""


class Task:
    def __init__(self, *a):
        pass


def plans(name, task, arch):
    return iter(())
