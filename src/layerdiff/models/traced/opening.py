"""Decides what transformers is to load for a model, and refuses early what it cannot."""

from importlib.util import find_spec

from layerdiff.errors import InputError
from layerdiff.models.files import ModelFiles
from layerdiff.models.traced import Checkpoint, Traced
from layerdiff.weights.store import Store

_ADVICE = "Upgrade transformers, or compare two traces with `layerdiff diff`."


def open_traced(files: ModelFiles, source: ModelFiles, checkpoint: Checkpoint, why: str) -> Traced:
    """The code and the settings are those of `source`, and the weights those of `files`. `why` ends a sentence."""
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        raise InputError(
            f"{files.path}: {why}. transformers can be the reference in its place: pip install 'layerdiff[torch]'"
        )
    if source.is_gguf:
        raise InputError(
            f"{files.path}: {why}. transformers can be the reference in its place: "
            "pass as --original the Hugging Face model that the file was converted from."
        )
    if source.config.get("quantization_config"):
        raise InputError(
            f"{source.config.origin} sets quantization_config, and layerdiff cannot read weights in that form. "
            "Use an unquantised checkpoint, or a GGUF file."
        )
    import transformers

    from layerdiff.models.traced.building import trace
    from layerdiff.models.traced.gguf_weights import Placement, place_weights
    from layerdiff.models.traced.loading import load_pretrained
    from layerdiff.models.traced.parameters import locate

    model_type = str(source.config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING and not checkpoint.trust_remote_code:
        advice = _ADVICE
        if source.config.get("auto_map"):
            advice = "It comes with code of its own: if you trust that code, pass --trust-remote-code to run it."
        raise InputError(
            f"{source.config.origin}: neither layerdiff nor transformers {transformers.__version__} knows the "
            f"architecture {model_type!r}. {advice}"
        )
    loaded = load_pretrained(checkpoint, _ADVICE, dtype=_stored_type(source.store))
    tensors, weights = locate(loaded, source.store)
    placement = Placement(Store(tensors), weights)
    if files is not source:
        placement = place_weights(placement.store, weights, files, checkpoint.name)
    return trace(checkpoint, loaded, placement, why)


def _stored_type(store: Store) -> str:
    """The narrowest type that holds all the matrices as they are, whatever the config says."""
    types = {each.type for each in store.tensors.values() if len(each.shape) > 1 and "float" in each.type}
    return types.pop() if types in ({"bfloat16"}, {"float16"}) else "float32"
