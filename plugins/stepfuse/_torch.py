"""Every private name of torch's that stepfuse uses, and every look at the call stack.

Any release of torch may break these, so they stand together, each with its reason.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo as disable_on_first_call
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])

# Set by torch's first FSDP, fairscale's and DeepSpeed's stage 3. None has a public test.
_FLAT_MARKS = ("_is_flat_param", "_fsdp_flattened", "_is_sharded", "ds_tensor")


def copy_each(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """One dispatch for many tensors, which no public function offers."""
    torch._foreach_copy_(targets, list(sources))


def add_each(targets: list[Tensor], terms: list[Tensor], scale: float) -> None:
    """As `copy_each`."""
    torch._foreach_add_(targets, terms, alpha=scale)


def divide_each(targets: list[Tensor], divisor: float) -> None:
    """As `copy_each`."""
    torch._foreach_div_(targets, divisor)


def never_compiled(function: F) -> F:
    """``torch.compiler.disable``, but without importing the compiler before the first call."""
    return cast(F, disable_on_first_call(function))


@cache
def openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """``GOMP_parallel`` of the OpenMP library that torch is linked to. Windows's has none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.restype = None
        function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return function


class Forms:
    """Some tensors' types, shapes, strides, dtypes and devices, which one call can check.

    Reading those in Python is a third of the host's time on a LoRA. It keeps no tensor alive.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._guard = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def are_those_of(self, tensors: Sequence[Tensor]) -> bool:
        """It may say no when they are, as under another autocast."""
        return bool(self._guard.check(*tensors))


def backward_id() -> int:
    """A hook is told neither whether autograd is running, nor for which call."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have it called when the present backward has ended well. No public hook runs then."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_after(param: Tensor, hook: Callable[[Tensor], None]) -> list[Any]:
    """The gradient hooks that run after this one. Those of a tensor cannot be listed in public."""
    hooks = [*(param._post_accumulate_grad_hooks or {}).values()]
    return hooks[hooks.index(hook) + 1 :] if hook in hooks else []


def have_scaler_announce_itself(optimizer: torch.optim.Optimizer, wanted: bool) -> None:
    """Only with this mark does a GradScaler show itself, by setting ``found_inf`` for `step`."""
    vars(optimizer)["_step_supports_amp_scaling"] = wanted


def tell_scaler(scaler: Any, optimizer: torch.optim.Optimizer, overflowed: Tensor) -> None:
    """Its ``update`` backs off by this record, which is otherwise made from ``param.grad``."""
    record = scaler._found_inf_per_device(optimizer)
    record.clear()
    record[overflowed.device] = overflowed.float()


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """A scheduler wraps `step`, and that is the only sign of it which cannot be deleted."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def keeping_version(tensor: Tensor) -> AbstractContextManager[None]:
    """For edits that are undone bit for bit, which autograd would refuse in an open graph."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def version(tensor: Tensor) -> int:
    """The count of a tensor's edits in place, which only autograd is meant to read."""
    return tensor._version


def gradient_dtype(param: Tensor) -> torch.dtype:
    """From torch 2.10 a parameter may ask for gradients of another dtype."""
    return getattr(param, "grad_dtype", None) or param.dtype


def is_unscaling(function: Any) -> bool:
    """Whether this is the function that a GradScaler gives a list of gradients to."""
    return function is torch._amp_foreach_non_finite_check_and_unscale_


def leaves(nested: Any) -> list[Any]:
    """What is in any nest of lists, tuples and dicts, as torch finds a function's arguments."""
    return tree_leaves(nested)


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    """A copy of the nest, with each of its `leaves` passed through ``function``."""
    return tree_map(function, nested)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Return how often each tensor has been changed in place, which nothing public tells."""
    return [*map(attrgetter("_version"), tensors)]


def register_as_dict(kind: type[dict[str, Any]]) -> None:
    """Have torch's tree functions look inside a subclass of dict, as they do inside a dict."""
    register_pytree_node(
        kind,
        lambda x: ([*x.values()], [*x]),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Importing that class takes a second."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    """This rank's part of any tensor. ``to_local`` would go through autograd."""
    return getattr(tensor, "_local_tensor", tensor)


def is_flat_shard(param: Tensor) -> bool:
    return any(vars(param).get(mark, False) is not False for mark in _FLAT_MARKS)


def fsdp_modules() -> list[Any]:
    """Every module under ``fully_shard``, since a parameter does not lead to its own."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    return [module for module in _module_state_mapping if isinstance(module, FSDPModule)]


class _IdleReducer:
    """Takes every call that DDP makes to its reducer and its logger."""

    def __init__(
        self, is_wanted: Callable[[], bool], on_loss: Callable[[Any], None], hook: RemovableHandle
    ) -> None:
        self.is_wanted, self._on_loss, self.hook = is_wanted, on_loss, hook

    @never_compiled
    def prepare_for_backward(self, _: Any) -> None:
        """Lightning's ``manual_backward`` runs inside the forward pass, and says so by this."""
        for caller in callers():
            if caller.function == "prepare_for_backward" and caller.mentions("output"):
                self._on_loss(caller.peek("output"))

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        """Lightning reads this when a run ends."""
        return SimpleNamespace(strs_map={}, ints_map={})


def idle_ddp(model: Any, is_wanted: Callable[[], bool], on_loss: Callable[[Any], None]) -> None:
    """Stop DDP's averaging and free its buckets, which nothing public does, while that is wanted.

    Its forward pass still moves inputs and shares buffers. ``on_loss`` is called before a backward
    that runs inside the forward pass, if DDP would have averaged its gradients.
    """
    model._remove_autograd_hooks()
    hook = model.register_forward_pre_hook(revive_if_unwanted)
    model.reducer = model.logger = _IdleReducer(is_wanted, on_loss, hook)


def is_idle(model: Any) -> bool:
    return isinstance(model.reducer, _IdleReducer)


def is_abandoned(model: Any) -> bool:
    """Whether it is idle, and has not run since the optimizer that idled it let it go."""
    return is_idle(model) and not model.reducer.is_wanted()


@never_compiled
def revive_if_unwanted(model: Any, *_: Any) -> None:
    """Undo `idle_ddp`."""
    if not is_abandoned(model):
        return
    model.reducer.hook.remove()
    params, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(params)
    model._ddp_init_helper(params, sparse, names, model.static_graph)
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()


def ddp_extra(model: Any) -> str | None:
    """What a DDP model does with gradients besides averaging them all, if anything."""
    extras = {
        "mixed_precision": model.mixed_precision is not None,
        "a communication hook": model._comm_hooks,
        "ignored or delayed parameters": model.parameters_to_ignore
        & dict(model.module.named_parameters()).keys(),
        "Join": model._join_config.enable,
        "the python_reducer of torch.compile": model._use_python_reducer,
    }
    return next((name for name, present in extras.items() if present), None)


def timeout_of(group: Any) -> timedelta | None:
    """How long a process group's collectives wait, if its backend says."""
    backends = map(group._get_backend, group._device_types)
    return next((x.options._timeout for x in backends if getattr(x, "options", None)), None)


def tensors_in(output: Any) -> Iterator[Tensor]:
    """As DDP finds them, in dataclasses too."""
    return torch.nn.parallel.distributed._find_tensors(output)


def copy_groups(zero: Any, source: list[dict[str, Any]], target: list[dict[str, Any]]) -> None:
    """A ZeroRedundancyOptimizer has its own groups, and matches them up only in `step`."""
    zero._sync_param_groups(source, target)


def share_weights(zero: Any) -> None:
    """As `copy_groups`, for the weights that other ranks update."""
    zero._sync_params()


class Caller:
    """A function on the call stack."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self.file, self.function = frame.f_code.co_filename, frame.f_code.co_name
        self.module: str = frame.f_globals.get("__name__", "")

    def mentions(self, name: str) -> bool:
        return name in (*self._frame.f_code.co_varnames, *self._frame.f_code.co_names)

    def peek(self, name: str) -> Any:
        """A variable, or None, of a function that will soon return."""
        return self._frame.f_locals.get(name)

    def read(self, *names: str) -> list[Any]:
        """Variables of a function that runs for long, such as a training loop."""
        variables = self._frame.f_locals
        values = [variables.get(name) for name in names]
        # Before Python 3.13 this is a copy on the frame, which would keep deleted models alive.
        if sys.version_info < (3, 13) and self._frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables.clear()
        return values

    def values(self) -> list[Any]:
        """Return the values of all its variables, for a search that does not go by name."""
        return self.read(*self._frame.f_locals)


def callers() -> Iterator[Caller]:
    """Wrappers and trainers tell an optimizer nothing of themselves, so it looks for them."""
    return (Caller(frame) for frame, _ in traceback.walk_stack(sys._getframe(1)))


def calling_object(module: str) -> Any:
    """The object whose method, defined in ``module``, is nearest on the call stack, or None."""
    if module not in sys.modules:
        return None
    found = (caller.read("self")[0] for caller in callers() if caller.module == module)
    return next((each for each in found if each is not None), None)


def constructing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is constructing the calling optimizer, if one is."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    found = (caller.peek("self") for caller in callers() if caller.module == module)
    return next((zero for zero in found if zero is not None), None)


def scheduler_is_calling() -> bool:
    return any(caller.module == "torch.optim.lr_scheduler" for caller in callers())


def scaler_is_calling() -> bool:
    return any(caller.module.endswith("grad_scaler") for caller in callers())


def module_is_moving() -> bool:
    """Whether ``Module.to`` or its like is calling, which moves and casts gradients too."""
    return any((x.module, x.function) == ("torch.nn.modules.module", "_apply") for x in callers())


def limit_of_calling_clip() -> float | None:
    """The limit of torch's clip by the norm, if that is calling and a 2-norm within it passes."""
    clips = [x for x in callers() if x.module == "torch.nn.utils.clip_grad"]
    if any(float(x.peek("norm_type") or 2) < 2 for x in clips):
        return None
    return next((float(x.peek("max_norm")) for x in clips if x.mentions("max_norm")), None)


def distributed_checkpoint_is_calling() -> bool:
    """It asks for `state_dict` as anyone would, but needs another layout."""
    return any(caller.module.startswith("torch.distributed.checkpoint.") for caller in callers())
