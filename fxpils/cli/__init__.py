"""The ``fxpils`` command, and the command line that training scripts share.

Heavy libraries load inside the commands, so that help and mistakes in flags are answered at once.
"""
