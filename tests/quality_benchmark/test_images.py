"""The diffusion tasks' baselines, scoring and table."""

import pytest
import torch
from PIL import Image

import cases
from quality import report
from quality.contenders import BASELINE, Settings
from quality.images import comparison, contenders, pretrained, scoring
from quality.training import Point


def test_the_kernel_distance_is_about_0_for_one_distribution_and_grows_with_a_shift():
    real = cases.noise((300, 32), 0)
    same, near, far = (
        scoring.kernel_distance(cases.noise((200, 32), 1) + x, real) for x in (0, 0.3, 1)
    )
    assert 10 * abs(same) < near < far


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_takes_a_convolution_as_a_matrix_and_leaves_the_rest_to_adamw():
    params = cases.parameters([(8, 4, 3, 3), (8,)])
    starts = [param.detach().clone() for param in params]
    optimizer = contenders.Muon(params, lr=1)
    optimizer.param_groups[0]["lr"] = 1e-2
    for at, param in enumerate(params):
        param.grad = cases.noise(param.shape, at) * torch.logspace(0, 1, 8).view(
            8, *[1] * (param.ndim - 1)
        )
    optimizer.step()
    kernel, bias = (param.detach() - start for param, start in zip(params, starts, strict=True))
    sizes = torch.linalg.svdvals(kernel.flatten(1))
    assert sizes[0] < 2 * sizes[-1]
    assert bias.abs().tolist() == pytest.approx([1e-2] * 8, rel=0.01)


def test_the_table_pairs_losses_by_seed():
    def result(*finals):
        return report.Result(
            Settings(warmup=None), [[Point(1, 1, 50), Point(2, 2, x)] for x in finals]
        )

    results = {BASELINE: result(30, 40), "Auto": result(29, 39.5)}
    rows = comparison.table(results, {BASELINE: [0.3, 0.5], "Auto": [0.1, 0.2]}).splitlines()
    assert rows[2].startswith("| Auto | rate 1 | 34.25 | 34.25 | -0.75 (-1.00 to -0.50) | 98 %")
    assert rows[2].endswith("| 0.150 (0.100 to 0.200) |")


def test_the_bands_of_timesteps_weigh_each_timestep_alike(tmp_path):
    for at in range(12):
        Image.new("RGB", (16, 16), (20 * at, 0, 0)).save(tmp_path / f"{at}.png")
    task = pretrained.Lora(tmp_path)
    total = sum(band.batch.timesteps.double().mean() * band.width for band in task.validation)
    assert float(total) / 1000 == pytest.approx(499.5, abs=1)
    assert sum(int((band.batch.timesteps < 32).sum()) for band in task.validation) == 64

    def predicts_nothing(images, timesteps, return_dict):
        return (torch.zeros_like(images),)

    predicts_nothing.parameters = lambda: iter([torch.zeros(1)])
    losses, weights = zip(*(task.loss(predicts_nothing, x) for x in task.validation), strict=True)
    assert sum(weights) == 1000
    assert float(sum(losses)) / 1000 == pytest.approx(1, abs=0.02)
