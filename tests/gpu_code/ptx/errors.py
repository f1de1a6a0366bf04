class Fault(Exception):
    """The kernel did something that a GPU would refuse, or whose result there is undefined."""


class OutOfBounds(Fault):
    pass


class Misaligned(Fault):
    pass


class Race(Fault):
    pass


class Deadlock(Fault):
    pass


class UnknownInstruction(Fault):
    pass
