"""Patches for Triton's interpreter: one bug fix, and two optimizations that halve its run time."""

from dataclasses import replace

from triton.runtime import interpreter


def cast_masks_to_bool():
    """Cast load masks to bool. Triton 3.9 broadcasts a scalar comparison as integers, which its own load rejects."""
    load = interpreter.InterpreterBuilder.create_masked_load

    def load_with_bool_mask(builder, pointers, mask, *rest):
        return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    interpreter.InterpreterBuilder.create_masked_load = load_with_bool_mask


def patch_once_per_launch():
    """Patch `triton.language` once per launch. The interpreter's default, at each device function call, is slow."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_module_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch(function)

    def launch_unpatched(executor, *arguments, **keywords):
        patched_modules.clear()
        return launch(executor, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_module_once, launch_unpatched


def disable_overflow_checks():
    """Disable the recomputation of integer operations for overflow checks, which only debug mode asserts."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
