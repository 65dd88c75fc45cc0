"""A fake trtexec: `trtexec.py VERSION FAULT OPTION...`. Like the real one, it rejects unknown options."""

import json
import sys
from pathlib import Path

version, fault, *arguments = sys.argv[1:]
options = {name: value for name, _, value in (argument.removeprefix("--").partition("=") for argument in arguments)}
print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{version}] [b3] # trtexec")
if "help" in options:
    sys.exit()

is_version_11 = version >= "11"
known_options = {"loadEngine", "device", "duration", "exportTimes", "exportProfile", "staticPlugins"}
known_options |= {"useCudaGraph", "noDataTransfers", "useSpinWait", "separateProfileRun"}
known_options |= {"noCudaGraph", "includeDataTransfers", "noSpinWait"} if is_version_11 else set()
if set(options) - known_options or not options["duration"].isdigit():
    sys.exit(f"[E] Unknown option: {set(options) - known_options}")
if fault == "crash" or not Path(options["loadEngine"]).exists():
    sys.exit("[01/02/2027-10:00:00] [E] Engine deserialization failed")
if Path(options["loadEngine"]).read_text() == "native" and not Path(options.get("staticPlugins", "")).is_file():
    sys.exit("[E] Cannot find plugin: LftrtKernel")
if fault == "capture":
    print("[W] The CUDA graph capture on the stream has failed.")

uses_graph = "noCudaGraph" not in options if is_version_11 else "useCudaGraph" in options
has_transfers = "includeDataTransfers" in options if is_version_11 else "noDataTransfers" not in options
has_profiler_overhead = "exportProfile" in options and not is_version_11 and "separateProfileRun" not in options
compute_ms = [(1 if uses_graph else 9) + has_transfers + has_profiler_overhead + 3 * (run == 50) for run in range(100)]
times = json.dumps([{"h2dMs": 0, "computeMs": ms, "d2hMs": 0, "latencyMs": ms + 0.01} for ms in compute_ms])
Path(options["exportTimes"]).write_text(times[:-9] if fault == "cut" else times)
if "exportProfile" in options:
    layers = {"__myl_AddMul_myl0_3": 0.25, "layers.0/scan_outputs": 0.75}
    rows = [{"name": name, "timeMs": ms * 100, "averageMs": ms, "medianMs": ms} for name, ms in layers.items()]
    Path(options["exportProfile"]).write_text(json.dumps([{"count": 100}, *rows]))
