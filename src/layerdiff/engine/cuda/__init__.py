"""The CUDA backend. PyTorch and Triton are imported only when a model is loaded."""

from importlib.util import find_spec
from typing import Any

from layerdiff.engine.backend import Backend, Settings
from layerdiff.errors import InputError
from layerdiff.models.model import Model

_OLDEST = (8, 0)  # Triton's own limit


def find_card() -> Any:
    """PyTorch's current CUDA device."""
    if not (find_spec("torch") and find_spec("triton")):
        raise InputError("--device cuda needs PyTorch and Triton. Run: pip install 'layerdiff[cuda]'")
    import torch

    if not torch.cuda.is_available():
        why = "finds no NVIDIA GPU" if torch.version.cuda else f"{torch.__version__} was built without CUDA"
        raise InputError(f"--device cuda cannot run: PyTorch {why}. Install a CUDA build and driver, or leave it out.")
    if torch.cuda.get_device_capability() < _OLDEST:
        raise InputError(f"--device cuda needs an Ampere GPU or a later one, not {torch.cuda.get_device_name()}.")
    return torch.device("cuda", torch.cuda.current_device())


def load(model: Model, settings: Settings) -> Backend:
    if settings.threads:
        raise InputError("--threads is for the CPU. Leave it out with --device cuda.")
    device = find_card()
    from layerdiff.engine.cuda.backend import CudaBackend

    return CudaBackend(model, settings, device)
