"""Runs the CUDA code on the CPU's tensors: its kernels are interpreted, or compiled for a GPU and never started."""

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

import layerdiff.engine.cuda


def use_the_cpu(patch):
    patch.setattr(layerdiff.engine.cuda, "find_card", lambda: torch.device("cpu"))
    patch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 32, 1 << 32))


def mend_interpreter(patch):
    """It converts arrays of one value to integers, which NumPy 2.4 refuses, and it spends most of its time patching
    Triton's language again for each inner function."""
    original, patch_language, patched = interpreter._patch_lang_tensor, interpreter._patch_lang, set()

    def mended(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def launch(function):
        patched.clear()
        return patch_language(function)

    def call(self, *arguments, **options):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*arguments, **options)

    patch.setattr(interpreter, "_patch_lang_tensor", mended)
    patch.setattr(interpreter, "_patch_lang", launch)
    patch.setattr(interpreter.InterpretedFunction, "__call__", call)


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def only_compile(patch):
    """Gives a dictionary that gets each kernel that is compiled."""
    kernels, run = {}, JITFunction.run

    def compile_it(self, *arguments, warmup, **options):
        options |= {"overlap": True} if "overlap" in options else {}
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    patch.setattr(driver, "_active", Hopper())
    patch.setattr(JITFunction, "run", compile_it)
    return kernels
