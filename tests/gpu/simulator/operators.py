"""Runs torch's operators on `cuda` tensors with the CPU's kernels, under CUDA's rules.

Those rules are that devices may not be mixed, and that some operators wait for the device.
"""

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from . import runtime

_CPU = torch.device("cpu")
_ALLOCATING = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
# torch's own code for these launches no kernel.
_WITHOUT_KERNEL = {
    *_ALLOCATING,
    *("set_", "resize_", "is_pinned", "_pin_memory", "record_stream", "detach", "_unsafe_view"),
    *("lift_fresh", "is_set_to", "squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_"),
    "_has_compatible_shallow_copy_type",
}
# The CPU needs their result, or its shape.
_WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_unique2"),
    *("unique_dim", "unique_consecutive", "bincount"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
# A CPU has no kernel for these, or none that changes the dtype. torch's formulas stand in.
_DECOMPOSED = {
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    "_fused_rms_norm_backward",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def install():
    # These are chosen before an operator reaches us, and have no kernels for a CPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Without its cache, torch's allocator counts nothing.
    torch.cuda.memory_allocated = lambda device=None: runtime.allocated.value
    torch.cuda.max_memory_allocated = lambda device=None: runtime.peak.value
    torch.cuda.reset_peak_memory_stats = _reset_peak
    # Printing a tensor turns modes off.
    describe = torch.Tensor.__repr__
    torch.Tensor.__repr__ = lambda x, **options: describe(_on_cpu(x), **options)
    _OnTheCpu().__enter__()


def _reset_peak(device=None):
    runtime.peak.value = runtime.allocated.value


class _OnTheCpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator would import torch's compiler

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.is_view:
            return operator(*args, **kwargs)
        tensors = _tensors_in([*args, *kwargs.values()])
        if not (any(x.is_cuda for x in tensors) or _is_cuda(kwargs.get("device"))):
            return operator(*args, **kwargs)
        if name in _WITHOUT_KERNEL:
            return _noted(name, args, operator(*args, **kwargs))
        if name in _COPIES:
            return _COPIES[name](*args, **kwargs)
        _note_accesses(operator, args, kwargs)
        if name in _WAITING or (name in _INDEXING and any(map(_index_waits, args[1]))):
            _wait()
        elif "foreach" not in name:
            _refuse_mixed_devices(name, tensors)
        return _compute(
            decomposition_table[operator] if name in _DECOMPOSED else operator, args, kwargs
        )


def _tensors_in(values):
    items = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in items if isinstance(x, torch.Tensor)]


def _is_cuda(device):
    return isinstance(device, torch.device) and device.type == "cuda"


def _stream():
    return torch._C._cuda_getCurrentRawStream(0)


def _wait():
    """Wait for the device, which torch reports if `set_sync_debug_mode` has asked it to."""
    torch.cuda.current_stream().synchronize()


def _index_waits(index):
    return index is not None and (index.is_cpu or index.dtype == torch.bool)


def _refuse_mixed_devices(name, tensors):
    on_cpu = any(x.is_cpu and (x.ndim or name in ("stack", "cat")) for x in tensors)
    if on_cpu and any(x.is_cuda for x in tensors):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu"
        )


def _noted(name, args, result):
    if name in _ALLOCATING and result.is_cuda:
        runtime.note_allocation(result.data_ptr(), _stream())
    elif name == "record_stream":
        runtime.note_record_stream(args[0].data_ptr())
    return result


def _note_accesses(operator, args, kwargs):
    for at, argument in enumerate(operator._schema.arguments):
        writes = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in _tensors_in([args[at] if at < len(args) else kwargs.get(argument.name)]):
            runtime.note_access(operator, tensor.data_ptr(), _stream(), writes)


def _on_cpu(x):
    """Return the CPU's stand-in for an argument. For a tensor, that is the same memory."""
    if isinstance(x, torch.Tensor) and x.is_cuda:
        if not x.numel():
            return torch.empty(x.shape, dtype=x.dtype, device=_CPU)
        storage = x.untyped_storage()
        same = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), _CPU, storage.nbytes()
        )
        alias = torch.empty(0, dtype=x.dtype, device=_CPU)
        alias.set_(same, x.storage_offset(), x.shape, x.stride())
        torch._C._set_neg(alias, x.is_neg())
        torch._C._set_conj(alias, x.is_conj())
        return alias
    if isinstance(x, torch.Generator) and _is_cuda(x.device):
        x.set_offset(x.get_offset() + 4)
        return torch.Generator().manual_seed(hash((x.initial_seed(), x.get_offset())) % 2**63)
    return _CPU if _is_cuda(x) else x


def _compute(operator, args, kwargs):
    given = tree_leaves((args, kwargs))
    args, kwargs = tree_map(_on_cpu, (args, kwargs))
    originals = dict(zip(map(id, tree_leaves((args, kwargs))), given, strict=True))

    def on_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        original = originals.get(id(result))
        if original is None:
            return _filled(_allocate(result, device="cuda"), result)
        if original.shape != result.shape:  # an empty `out`, which the operator has resized
            return _filled(original.resize_(result.shape), result)
        return original

    return tree_map(on_device, operator(*args, **kwargs))


def _allocate(like, **options):
    return _noted("empty_like", (), torch.empty_like(like, **options))


def _filled(target, source):
    runtime.note_access("a copy", target.data_ptr(), _stream(), True)
    _on_cpu(target).copy_(_on_cpu(source))
    return target


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return _filled(target, source)
    runtime.note_access("a copy", source.data_ptr(), _stream(), False)
    _filled(target, source)
    if target.is_cuda != source.is_cuda and target.numel():
        on_cpu = source if target.is_cuda else target
        if not (non_blocking and on_cpu.is_pinned()):
            _wait()
    return target


def _copy_each(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        _copy(target, source, non_blocking)


def _converted(source, non_blocking=False, **options):
    options["pin_memory"] = non_blocking and options.get("device") == _CPU
    target = _allocate(source, **options)
    return target if target.is_meta else _copy(target, source, non_blocking)


_COPIES = {"copy_": _copy, "_foreach_copy_": _copy_each, "_to_copy": _converted}
