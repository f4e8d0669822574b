"""A fused update waits for gradients that another stream is still making.

The simulated device checks the order of every access. On a GPU the other stream is held up, so
that an update that did not wait would read what was in the memory before.
"""

import torch

import cases
from cases import PLAIN, assert_same, snapshot
from gpu import simulate
from gpu.tiers import each

_DELAY = 100_000_000  # cycles: about a twentieth of a second


class _Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        if not simulate.is_active():
            torch.cuda._sleep(_DELAY)
        return gradient.clone()


def early_frees():
    """Count the tensors whose memory could have been reused while a kernel still read it."""
    if not simulate.is_active():
        return 0
    from gpu.simulator import runtime

    return runtime.early_frees.value


def train(backend, bucket_size, on_side):
    """The parameter at index ``on_side``, if any, is used on a stream of its own."""
    params = cases.parameters([(40, 16)] * 2, device="cuda")
    slopes = [[cases.gradient(x, at, step) for at, x in enumerate(params)] for step in range(3)]
    options = {"backend": backend, "bucket_size": bucket_size, "fused_back_pass": True}
    optimizer = PLAIN["adamw"](params, **options)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for each_slope in slopes:
        side.wait_stream(main)
        losses = []
        for at, (param, slope) in enumerate(zip(params, each_slope, strict=True)):
            with torch.cuda.stream(side if at == on_side else main):
                used = _Slow.apply(param) if at == on_side else param
                losses.append((used * slope).sum())
        main.wait_stream(side)
        sum(losses).backward()
        optimizer.step()
        del used, losses  # the graph would tie each parameter to this step's stream
    return snapshot(optimizer)


@each(
    backend=["triton", "torch"],
    bucket_size=[1, 1280, 10**6],  # a bucket for each, one that both fill, and one left for step()
    on_side=[0, 1],
    telling=[("triton", size, at) for size in (1, 1280, 10**6) for at in (0, 1)],
)
def test_a_gradient_from_a_side_stream_is_waited_for(backend, bucket_size, on_side):
    want, before = train(backend, bucket_size, None), early_frees()
    assert_same(train(backend, bucket_size, on_side), want)
    assert early_frees() == before
