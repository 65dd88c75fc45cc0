"""`make gpu-check`: all checks that need a GPU. It installs nothing, and needs no network.

`stages.py` lists the checks. `cli.py` runs each in a subprocess, so that it continues after a failure, a crash or a
timeout, and collects their output in one report. The other modules that `stages.py` names are the checks.
"""
