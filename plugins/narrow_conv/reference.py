from torch import Tensor
from torch.nn import functional as F


def narrow_conv(x: Tensor, weight: Tensor, bias: Tensor, *, dilation: int, slope: float) -> tuple[Tensor]:
    kernel = weight.permute(3, 2, 0, 1).unsqueeze(2)
    spacing = (1, dilation, dilation)
    y = F.conv3d(x.movedim(-1, 1), kernel, bias.to(x.dtype), padding=(0, dilation, dilation), dilation=spacing)
    return (F.leaky_relu(y, slope).movedim(1, -1),)
