"""The `torch.optim` contract: options, groups, saving and loading."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import torch
from torch.optim.optimizer import ParamsT

from stepfuse._errors import OptionError
from stepfuse._state import checkpoint, loading
from stepfuse._state.loading import SavedGroup, Shapes

from . import options
from .options import Check

Group: TypeAlias = dict[str, Any]

_COMMON: dict[str, Check] = {
    "stochastic_rounding": options.flag,
    "skip_nonfinite": options.flag,
    "seed": options.integer(),
}
# How the step is run. These change no result, so they are neither in groups nor saved.
_EXECUTION: dict[str, Check] = {
    "fused_back_pass": options.flag,
    "bucket_size": options.optional(options.integer(1)),
    "backend": options.one_of("auto", "torch", "triton"),
}
# Keys that torch's schedulers and tools add, some close to the name of an option.
_TORCH_KEYS = {"params", "param_names", "initial_lr", "max_momentum", "base_momentum"}


class CheckedOptimizer(torch.optim.Optimizer):
    """An optimizer that checks every option at once, and whose state survives a round trip."""

    #: The name in checkpoints.
    _algorithm: ClassVar[str]
    #: The algorithm's options.
    _checks: ClassVar[Mapping[str, Check]]
    #: Options that no group may set to a value of its own.
    _shared: ClassVar[tuple[str, ...]] = ()
    #: A group's running values without which a run cannot carry on.
    _running: ClassVar[tuple[str, ...]] = ()
    #: Keys that tell the groups of the published optimizer whose state `_adopt` takes.
    _published_keys: ClassVar[tuple[str, ...]] = ()

    #: Whether the maths is the same when all tensors are joined into one vector.
    supports_flat_params: ClassVar[bool]

    _options_by_algorithm: ClassVar[dict[str, Mapping[str, Check]]] = {}
    _published_keys_by_algorithm: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __init_subclass__(cls) -> None:
        if "_checks" in vars(cls):
            cls._options_by_algorithm[cls._algorithm] = cls._checks
            cls._published_keys_by_algorithm[cls._algorithm] = cls._published_keys

    def __init__(self, params: ParamsT, given: Mapping[str, Any]) -> None:
        given = {
            "stochastic_rounding": True,
            "skip_nonfinite": True,
            "seed": 0,
            "fused_back_pass": False,
            "bucket_size": None,
            "backend": "auto",
            **given,
        }
        defaults = self._checked(given, in_group=False)
        self._execution = {name: defaults.pop(name) for name in _EXECUTION}
        self._settle(defaults)
        super().__init__(params, defaults)

    def _settle(self, defaults: Group) -> None:
        """Resolve what depends on several of the constructor's options."""

    def _start_group(self, group: Group) -> None:
        """Check a new group's options against each other, and start its running values."""

    def _adopt(self, groups: list[SavedGroup]) -> None:
        """Edit the published optimizer's saved groups and state into our form."""

    def _resume(self, saved: SavedGroup) -> None:
        """Edit a saved group, ours or adopted, once it has all its options."""

    def _lay_out(self, saved: SavedGroup) -> None:
        """Convert between the layouts of whole and of sharded state."""

    def _state_shapes(self, saved: SavedGroup) -> list[Shapes]:
        """What each entry of a saved group must hold."""
        raise NotImplementedError

    def _all_checks(self) -> dict[str, Check]:
        return {**self._checks, **_COMMON, **_EXECUTION}

    def _objections(self, keys: Iterable[str], *, in_group: bool) -> list[str]:
        valid, others = self._all_checks(), self._options_by_algorithm
        unknown = (
            key for key in keys if key not in valid and not (in_group and key in _TORCH_KEYS)
        )
        found = (
            options.objection(key, self._algorithm, valid, others, in_group) for key in unknown
        )
        return list(filter(None, found))

    def _checked(self, given: Mapping[str, Any], *, in_group: bool) -> Group:
        # A group may be handed on from an optimizer like this one, running values and all.
        handed_on = in_group and given.get("algorithm") == self._algorithm
        if not handed_on and (objections := self._objections(given, in_group=in_group)):
            raise OptionError("\n".join(objections))
        checks = self._all_checks()
        return {key: checks[key](key, x) if key in checks else x for key, x in given.items()}

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with any options of their own, at any point of a run."""
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        param_group.update(self._checked(param_group, in_group=True))
        whole = {**self._execution, **{name: self.defaults[name] for name in self._shared}}
        for name, value in whole.items():
            if param_group.get(name, value) != value:
                raise OptionError(
                    f"{name}={param_group[name]!r} cannot be set for one group. "
                    f"Pass it to {self._algorithm} itself."
                )
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                if not param.is_floating_point() and (param.requires_grad or param.is_complex()):
                    raise OptionError(
                        f"{self._algorithm} cannot train a {param.dtype} parameter. Store a "
                        "complex one as a real tensor, with torch.view_as_real."
                    )
            self._start_group(param_group)
        except OptionError:
            self.param_groups.pop()
            raise
        param_group.update(
            algorithm=self._algorithm, format_version=checkpoint.FORMAT_VERSION, nonfinite=0.0
        )

    def state_dict(self) -> dict[str, Any]:
        """The state as tensors and plain values. As in torch, the tensors are live."""

        def finish(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return {
                "state": checkpoint.map_tensors(saved["state"], checkpoint.standalone),
                "param_groups": [checkpoint.saved_group(group) for group in saved["param_groups"]],
                checkpoint.STEPPED: sorted(key for key, entry in saved["state"].items() if entry),
            }

        with self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of saved state, with its dtypes kept, on each parameter's device.

        It may be the published optimizer's. State that does not fit raises a ValueError, and
        leaves the optimizer as it was.
        """
        states: dict[torch.Tensor, Any] = {}

        # torch would cast the state to each parameter's dtype, so it gets the groups alone.
        def withhold(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            groups = self._fitted(given, self.param_groups)
            for group in groups:
                for param, _key, state in group.entries:
                    states[param] = checkpoint.copied(state, param.device)
            return {"state": {}, "param_groups": [group.values for group in groups]}

        def install(_: torch.optim.Optimizer) -> None:
            self.state.update(states)
            # A group that is added later must agree with the loaded ones.
            self.defaults.update({name: self.param_groups[0][name] for name in self._shared})

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _fitted(self, given: dict[str, Any], own: list[Group]) -> list[SavedGroup]:
        """Saved state in today's form, once it is known to fit. Changes nothing else."""
        groups = loading.paired(given, own)
        if all(loading.was_written_with(group, self._published_keys) for group in groups):
            try:
                self._adopt(groups)
            except KeyError as error:
                raise ValueError(
                    f"This state is missing its {error}. Use an intact checkpoint."
                ) from None
            for group in groups:
                group.values["algorithm"] = self._algorithm
        for group in groups:
            loading.check_writer(group, self._published_keys_by_algorithm)
            loading.complete(group, self._running, self._all_checks())
            self._resume(group)
            self._lay_out(group)
            for entry, shapes in zip(group.entries, self._state_shapes(group), strict=True):
                loading.check_entry(entry, shapes)
        return groups
