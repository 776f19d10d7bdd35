"""The amount of exact exchange in a hybrid functional."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExchangeMixing:
    """The operator (`short_range` erfc(`omega` r) + `long_range` erf(`omega` r)) / r, with r in bohr.

    A global hybrid has equal fractions and `omega` 0. It is false if there is no exact exchange.
    """

    short_range: float = 0.0
    long_range: float = 0.0
    omega: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.short_range or self.long_range)
