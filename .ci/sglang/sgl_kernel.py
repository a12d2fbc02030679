"""Takes the place of SGLang's compiled kernels. It imports them, but calls none on its native torch path."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def not_built(*args, **kwargs):
        raise RuntimeError(f"The test install of SGLang has no sgl_kernel.{name}.")

    return not_built
