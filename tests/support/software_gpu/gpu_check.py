"""The entry point of `make gpu-check GPU=software`: runs `benchmarks.gpu_check` on the software GPU."""

import sys

from benchmarks.gpu_check import cli
from benchmarks.gpu_check.stages import create_model_stages
from tests.support import software_gpu


def main(arguments=None):
    if not software_gpu.is_available():
        print("the software GPU needs CuPy 14.3 or later; `make test` installs it", file=sys.stderr)
        return 2
    stages = create_model_stages(30, "whole plugin graph", "tests.support.software_gpu.whole_graph.check_plugin_graph")
    with software_gpu.enable_software_gpu():
        return cli.main(arguments, dry_run_stages=stages)


if __name__ == "__main__":
    sys.exit(main())
