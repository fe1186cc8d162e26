"""The mixed-precision policy."""


class Precision:
    pass
