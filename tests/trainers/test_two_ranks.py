"""Each trainer's DDP model reaches a fused optimizer."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import stepfuse
from by_hand import AVERAGED, FUSED, OPTIMIZERS, ROWS, Net, replay, weights
from cases import assert_same
from forking import ranks_on_loopback, run_ranks
from fusing import has_gradient

MAKE = partial(AVERAGED, **FUSED)


def _hugging_face(net, folder):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        max_steps=2,
    )
    transformers.Trainer(
        net,
        arguments,
        train_dataset=ROWS,
        optimizers=(MAKE(net.parameters()), None),
        callbacks=[stepfuse.transformers.StepfuseCallback()],
    ).train()


def _lightning(net, folder):
    import lightning

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            return MAKE(self.parameters())

        def training_step(self, batch):
            return self.net(**batch)["loss"]

    model = Module()
    model.net = net
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        default_root_dir=folder,
        logger=False,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        max_steps=2,
        callbacks=[stepfuse.lightning.StepfuseCallback()],
    ).fit(model, DataLoader(ROWS))


def _train(trainer, folder):
    trainer(net := Net(), str(folder))
    torch.save((weights(net), net.batches), folder / f"{torch.distributed.get_rank()}.pt")


@pytest.mark.thorough
@pytest.mark.parametrize("trainer", [_hugging_face, _lightning])
def test_two_ranks_clip_and_accumulate_as_one_would(trainer, tmp_path):
    for outcome in run_ranks(_train, trainer, tmp_path, environments=ranks_on_loopback()):
        assert outcome.code == 0, outcome.output
    (got, batches), (other, more) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same(other, got)
    both = [batch for pair in zip(batches, more, strict=True) for batch in pair]
    want = replay(partial(MAKE, max_grad_norm=1.0), both, [4, 4])[2].average
    start = weights(Net())
    for name in start:
        torch.testing.assert_close(
            got[name] - start[name], want[name] - start[name], rtol=1e-3, atol=1e-6
        )


def _gan(folder):
    """Lightning's recipe: backward runs inside DDP's forward pass, with the other part frozen."""
    import lightning

    class GAN(lightning.LightningModule):
        automatic_optimization = False

        def __init__(self, fused):
            super().__init__()
            self.parts, self.fused = torch.nn.ModuleList([Net(0), Net(1)]), fused

        def configure_optimizers(self):
            ours = OPTIMIZERS["nag"](self.parts[0].parameters(), **FUSED if self.fused else {})
            return [ours, torch.optim.SGD(self.parts[1].parameters(), lr=0.01)]

        def training_step(self, batch):
            for optimizer in self.optimizers():
                for syncs in (False, True):
                    with optimizer.toggle_model(sync_grad=syncs):
                        self.manual_backward(sum(x(**batch)["loss"] for x in self.parts))
                held.append(sum(map(has_gradient, self.parameters())))
                optimizer.step()
                optimizer.zero_grad()

    results = []
    for fused in (False, True):
        model, held = GAN(fused), []
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp_find_unused_parameters_true",
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            max_steps=6,
            callbacks=[stepfuse.lightning.StepfuseCallback()],
        ).fit(model, DataLoader(ROWS))
        results.append(weights(model))
    assert held == [0, 4] * 3
    torch.testing.assert_close(*results)
    torch.save(results[1], f"{folder}/{torch.distributed.get_rank()}.pt")


@pytest.mark.thorough
@pytest.mark.telling
def test_lightnings_gan_gives_the_unfused_result_on_identical_ranks(tmp_path):
    for outcome in run_ranks(_gan, str(tmp_path), environments=ranks_on_loopback()):
        assert outcome.code == 0, outcome.output
    assert_same(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)))
