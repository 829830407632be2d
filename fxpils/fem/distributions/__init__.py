"""Input distributions, each bound to the ``Function`` or ``Constant`` that it fills."""
