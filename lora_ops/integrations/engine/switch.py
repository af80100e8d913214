"""The environment variable that turns a plugin on."""

import os
import warnings
from typing import NamedTuple

ADD_ON = "add-on"


class Switch(NamedTuple):
    variable: str

    def value(self) -> str:
        return os.environ.get(self.variable, "")

    def is_on(self) -> bool:
        """Whether the value is 1 or add-on. It warns about any value that means neither on nor off."""
        if self.value() not in ("", "0", "1", ADD_ON):
            message = f"{self.variable} must be 0, 1 or {ADD_ON}, got {self.value()!r}: lora-ops stays off"
            warnings.warn(message, stacklevel=2)
        return self.value() in ("1", ADD_ON)
