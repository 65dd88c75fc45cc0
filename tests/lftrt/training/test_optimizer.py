import torch

from lftrt.training.optimizer import MuonWithAdam


def test_updates_match_pytorch_muon_and_adam():
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(48, 32), (48, 32), (32, 64), (32,)]]
    weights, reference_weights = ([torch.nn.Parameter(x.clone()) for x in initial_weights] for _ in range(2))
    optimizers = [
        MuonWithAdam([{"params": weights}], 0.01),
        torch.optim.Muon(reference_weights[:3], 0.01, weight_decay=0.03, momentum=0.92, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(reference_weights[3:], 0.01),
    ]
    optimizers[0].found_inf = torch.zeros(())
    for _ in range(3):
        gradients = [torch.randn_like(weight) for weight in weights]
        for weight, reference, gradient in zip(weights, reference_weights, gradients, strict=True):
            weight.grad, reference.grad = gradient.clone(), gradient / torch.nn.utils.get_total_norm(gradients)
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(weights, reference_weights, initial_weights, strict=True):
        assert (actual - expected).norm() < 0.05 * (expected - initial).norm()  # PyTorch's Muon computes in BF16
