"""PyTorch baselines: the reference networks in eager mode and under `torch.compile`."""

import copy
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from export.models.l2fmamba.fused import pack_scan_operands
from export.models.l2fmamba.reference import Mixer
from plugins import scan
from plugins.adapter.torch_op import run_kernel

MixerScan = Callable[[Tensor], Tensor]  # z -> the sum of one mixer's four scan directions


@dataclass(frozen=True)
class Baseline:
    label: str
    run: Callable[..., Tensor]


def create_eager_baseline(network: nn.Module, device: str) -> Baseline:
    return _create_baseline("eager FP32", copy.deepcopy(network).to(device), device)


def create_compiled_baseline(network: nn.Module, device: str) -> Baseline:
    """Compile a copy of `network`, in FP16 if `device` is a GPU. On a CPU, FP16 is many times slower than FP32."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    label = "torch.compile FP32" if device == "cpu" else "torch.compile FP16, CUDA graph"
    network = copy.deepcopy(network).to(device)
    eager = _create_baseline(label, network, device)  # before the cast: the scan's weights must stay FP32
    for weight in network.to(dtype).parameters():
        if weight.ndim in (4, 5):
            weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last
    function = torch.compile(eager.run, dynamic=False)
    return Baseline(eager.label, lambda *inputs: function(*(tensor.to(dtype) for tensor in inputs)))


def capture_cuda_graph(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(*inputs)  # warm-up: a capture allows neither compilation nor allocation
    with torch.cuda.graph(graph, stream=stream):
        outputs = function(*inputs)

    def replay_graph() -> Tensor:
        graph.replay()
        return outputs

    return replay_graph


def _create_baseline(label: str, network: nn.Module, device: str) -> Baseline:
    """Give `network` the fastest selective scan for `device`. Its own Python loop would be a weak GPU baseline."""
    mixers = [module for module in network.modules() if isinstance(module, Mixer)]
    if not mixers:
        return Baseline(label, network)
    if device == "cpu":
        create_scan, name = _create_loop_scan, "token-by-token scan"
    elif importlib.util.find_spec("mamba_ssm"):
        create_scan, name = _create_mamba_scan, "mamba_ssm's scan"
    else:
        create_scan, name = _create_lftrt_scan, "lftrt's scan (mamba_ssm is not installed)"
    scans = {mixer: create_scan(mixer) for mixer in mixers}
    return Baseline(f"{label}, {name}", lambda luma: network(luma, lambda mixer, z: scans[mixer](z)))


def _create_loop_scan(mixer: Mixer) -> MixerScan:
    """Exclude the recurrence of `mixer` from `torch.compile`, which would unroll its loop over all tokens."""
    return partial(mixer.scan_directions, recurrence=torch.compiler.disable(mixer.run_recurrence))


def _create_mamba_scan(mixer: Mixer) -> MixerScan:
    state_matrix = -mixer.log_rates.exp()
    skip = mixer.scan_skip.clone()
    dt_bias = mixer.dt_bias.flatten().clone()

    def run_recurrence(z: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Convert to mamba_ssm's layout: the sequence axis last, and the four directions as channel groups."""
        sequences = [z.mT.flatten(1, 2), dt.mT.flatten(1, 2), b.mT, c.mT]
        y = _run_mamba_scan([tensor.contiguous() for tensor in sequences], state_matrix, skip, dt_bias)
        return y.unflatten(1, (4, -1)).mT

    return partial(mixer.scan_directions, recurrence=run_recurrence)


@torch.library.custom_op("benchmarks::mamba_scan", mutates_args=())
def _run_mamba_scan(sequences: list[Tensor], state_matrix: Tensor, skip: Tensor, dt_bias: Tensor) -> Tensor:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    z, dt, b, c = sequences
    return selective_scan_fn(z, dt, state_matrix, b, c, skip, delta_bias=dt_bias, delta_softplus=True)


_run_mamba_scan.register_fake(lambda sequences, *weights: torch.empty_like(sequences[0]))


def _create_lftrt_scan(mixer: Mixer) -> MixerScan:
    proj_weight, weights = pack_scan_operands(mixer, mixer.out_proj.in_features)

    def run_scan(z: Tensor) -> Tensor:
        y = _run_lftrt_scan(z, z @ proj_weight.to(z.dtype), weights, mixer.order, mixer.states)
        return y.unflatten(-1, (4, -1)).sum(-2)

    return run_scan


@torch.library.custom_op("benchmarks::lftrt_scan", mutates_args=())
def _run_lftrt_scan(z: Tensor, proj: Tensor, weights: Tensor, order: str, states: int) -> Tensor:
    chunk = scan.compute_chunk_length(tuple(z.shape), order, torch.cuda.get_device_properties().multi_processor_count)
    return scan.selective_scan(run_kernel, z, proj, weights, order, states, chunk)


_run_lftrt_scan.register_fake(lambda z, *rest: z.new_empty(*z.shape[:-1], 4 * z.shape[-1]))
