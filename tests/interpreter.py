"""Triton's interpreter, which runs the kernels on a CPU. The tests in `gpu` compile them."""

import dataclasses
import os
from functools import cache


def select():
    """Triton chooses between compiler and interpreter when it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"


def deselect():
    os.environ.pop("TRITON_INTERPRET", None)


@cache
def hasten():
    """Cut work that changes no result, and takes most of the interpreter's time."""
    from triton.language import core
    from triton.runtime import interpreter

    # It swaps its own operations into triton.language, and out again, for every call.
    swap_in, swapped = interpreter._patch_lang, {}

    def once(function):
        module = function.__globals__.get("__name__")
        if module not in swapped:
            swapped[module] = swap_in(function)
            if swapped[module] is not None:
                swapped[module].restore = lambda: None
        return swapped[module]

    interpreter._patch_lang = once
    # It checks every 32-bit sum for overflow, and outside debugging discards the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It builds the same few types over and over.
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    _copy_instances(core.block_type, lambda kind, shape: (kind.name, *_plain(shape)))
    _copy_instances(core.tensor, lambda handle, kind: kind.name, fresh="handle")


def _plain(shape):
    return getattr(shape, "values", shape)


def _remembered(function, key):
    known = {}
    return lambda x: known.get(key(x)) or known.setdefault(key(x), function(x))


def _copy_instances(cls, key, fresh=None):
    """Have a constructor copy the attributes that it once set for the same key."""
    construct, known = cls.__init__, {}

    def init(self, *args):
        if (attributes := known.get(name := key(*args))) is None:
            construct(self, *args)
            known[name] = dict(vars(self))
        else:
            vars(self).update(attributes)
        if fresh:
            setattr(self, fresh, args[0])

    cls.__init__ = init
