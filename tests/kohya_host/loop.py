"""A LoRA trainer of our own under real accelerate, that calls an optimizer as Kohya does."""

import argparse
import ast
import importlib
import math
import types

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.checkpoint import checkpoint

import cases

SETTINGS = {
    "AdamW": (0.01, ["weight_decay=0.1"]),
    "Lion": (0.003, ["betas=0.9,0.95"]),
    "AutoScheduleFree": (1.0, ["d0=1e-4"]),
    "ProdigyPlusScheduleFree": (1.0, ["d0=1e-3"]),
    "Prodigy": (1.0, ["d0=1e-3", "d_coef=0.2"]),
    "NAG": (0.3, ["momentum=0.9"]),
    "Adafactor": (0.01, ["relative_step=False", "scale_parameter=False"]),
    "DAdaptAdan": (1.0, ["d0=1e-3", "growth_rate=1.1"]),
    "Kron": (0.01, []),
}


def settings(name="ProdigyPlusScheduleFree", *more_args, **changes):
    rate, optimizer_args = SETTINGS[name]
    defaults = dict(
        optimizer_type=f"kohya_hooks.{name}",
        optimizer_args=[*optimizer_args, *more_args],
        learning_rate=rate,
        lora_plus=2,
        lr_scheduler="constant",
        lr_warmup_steps=0,
        max_grad_norm=0.0,
        mixed_precision="no",
        full_bf16=False,
        gradient_accumulation_steps=1,
        gradient_checkpointing=False,
        module_dropout=0.0,
        network_module="networks.lora",
        scale_weight_norms=None,
        max_train_steps=10,
        save_every_n_steps=None,
        sample_every_n_steps=None,
        fused_backward_pass=False,
        save_state=None,
        resume=None,
        logging_dir=None,
    )
    return argparse.Namespace(**{**defaults, **changes})


class Network(nn.Module):
    def __init__(self, layers=6):
        super().__init__()
        self.downs = nn.ParameterList(0.2 * cases.noise((4, 40), at) for at in range(layers))
        self.ups = nn.ParameterList(torch.zeros(40, 4) for _ in range(layers))
        self.unused = nn.Parameter(torch.ones(4, 40))

    def forward(self, x, dropped=(), checkpointed=False):
        def layer(x, at):
            return x + (x @ self.downs[at].T @ self.ups[at].T).to(x.dtype)

        x = x.to(self.unused.dtype).requires_grad_()
        for at in (at for at in range(len(self.ups)) if at not in dropped):
            x = checkpoint(layer, x, at, use_reentrant=True) if checkpointed else layer(x, at)
        return x

    @torch.no_grad()
    def apply_max_norm_regularization(self, limit, device):
        for down, up in zip(self.downs, self.ups, strict=True):
            if (norm := (up @ down).norm()) > limit:
                for factor in (down, up):
                    factor.mul_((limit / norm).sqrt())


def get_optimizer(args, groups):
    options = {k: ast.literal_eval(v) for k, v in (x.split("=") for x in args.optimizer_args)}
    module, name = args.optimizer_type.rsplit(".", 1)
    cls = getattr(importlib.import_module(module), name)
    optimizer = cls(groups, lr=args.learning_rate, **options)
    getattr(optimizer, "train", list)()
    return optimizer


def _train(args, calls_eval):
    accelerator = Accelerator(
        cpu=True,
        mixed_precision=args.mixed_precision,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        log_with="tensorboard" if args.logging_dir else None,
        project_dir=args.logging_dir,
    )
    network = Network()
    groups = [
        {"params": {"a": network.unused, **dict(enumerate(network.downs))}.values()},
        {
            "params": dict(enumerate(network.ups)).values(),
            "lr": args.lora_plus * args.learning_rate,
        },
    ]
    raw = get_optimizer(args, groups)
    switches = calls_eval and args.optimizer_type.endswith("ScheduleFree")
    optimizer_eval_fn, train_fn = (raw.eval, raw.train) if switches else (list, list)
    scheduler = torch.optim.lr_scheduler.LambdaLR(raw, lambda step: 1)
    network.to(torch.bfloat16 if args.full_bf16 else torch.float32)
    per_epoch = 4 * args.gradient_accumulation_steps * accelerator.num_processes
    loader = torch.utils.data.DataLoader([cases.noise((8, 40), 9, at) for at in range(per_epoch)])
    wrapped, optimizer, loader, scheduler = accelerator.prepare(network, raw, loader, scheduler)
    model = network if args.network_module else wrapped  # a LoRA's forward bypasses DDP
    accelerator.init_trackers("run")
    run = types.SimpleNamespace(saved={}, points={}, losses=[], held=[], shown=[], optimizer=raw)

    def weights():
        return [param.detach().clone() for param in network.parameters()]

    def note_point(*_):
        zs = [raw.state.get(param, {}).get("z", param).clone() for param in network.parameters()]
        run.points[max(run.points, default=0) + 1] = weights(), zs

    raw.register_step_post_hook(note_point)
    global_step = 0
    if args.resume:
        accelerator.load_state(args.resume)
        global_step = 4
    optimizer_eval_fn()
    train_fn()
    for _ in range(math.ceil((args.max_train_steps - global_step) / 4)):
        for batch in loader:
            with accelerator.accumulate(wrapped):
                draws = cases.noise((6,), global_step).abs()
                dropped = [at for at in range(1, 6) if draws[at] < args.module_dropout]
                output = model(batch, dropped, args.gradient_checkpointing)
                loss = (output.float() - 0.5 * batch).square().mean()
                accelerator.backward(
                    loss if args.network_module else loss + 0 * network.unused.sum()
                )
                if accelerator.sync_gradients:
                    run.held.append(sum(param.grad is not None for param in network.parameters()))
                    for param in network.parameters():
                        if param.grad is not None and args.network_module:
                            param.grad = accelerator.reduce(param.grad, reduction="mean")
                    if args.max_grad_norm:
                        accelerator.clip_grad_norm_(network.parameters(), args.max_grad_norm)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad(set_to_none=True)
            if args.scale_weight_norms:
                network.apply_max_norm_regularization(args.scale_weight_norms, "cpu")
            if accelerator.sync_gradients:
                global_step += 1
                optimizer_eval_fn()
                if not raw.param_groups[0].get("train_mode", True):
                    run.shown.append(global_step)
                if args.save_every_n_steps and global_step % args.save_every_n_steps == 0:
                    run.saved[global_step] = weights()
                train_fn()
                run.losses.append(loss.item())
                accelerator.log({"loss": loss.item(), "lr/unet": 1.0}, step=global_step)
            if global_step >= args.max_train_steps:
                break
        optimizer_eval_fn()
        run.saved[global_step] = weights()
        if args.save_state and global_step == 4:
            accelerator.save_state(args.save_state)
        train_fn()
    optimizer_eval_fn()
    run.final = weights()
    for tracker in accelerator.trackers:
        tracker.finish()
    return run


def train(args, script="train_network.py", calls_eval=True):
    """Run the loop as if it stood in ``script``, with or without Kohya's calls to ``eval()``."""
    code = _train.__code__.replace(co_filename=script)
    if not calls_eval:
        names = tuple(name.replace("optimizer_eval_fn", "nothing") for name in code.co_varnames)
        code = code.replace(co_varnames=names)
    try:
        return types.FunctionType(code, globals())(args, calls_eval)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
