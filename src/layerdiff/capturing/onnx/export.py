"""Finds an export's files, and opens the graphs that run its first call and its later ones."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx.inliner

from layerdiff.errors import InputError
from layerdiff.models.model import Model
from layerdiff.untrusted import parsing

BRANCH_INPUT = "use_cache_branch"

_FIRST, _LATER = "decoder_model", "decoder_with_past_model"  # optimum's two files, where they are not merged
_QUANTISED = re.compile(r"MatMul(NBits|Bnb4|Integer.*|FpQ4)|.*Quantize.*|QLinear.*|GatherBlockQuantized")


@dataclass(frozen=True, eq=False)
class Part:
    """A graph with no branch at its top. Weights in other files are not loaded."""

    path: Path
    model: onnx.ModelProto
    weights: Path
    """The folder that holds those files."""


def find_file(given: Path | None, model: Model) -> Path:
    """A folder, such as the model's own, must hold one export."""
    if given and given.is_file():
        return given
    if given and not given.is_dir():
        raise InputError(f"--onnx {given} does not exist. Check the path.")
    folder = given or (model.files.path.parent if model.files.is_gguf else model.files.path)
    found = sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])
    found = [path for path in found if _LATER not in path.name or _paired(path)[0] not in found]
    if not found:
        raise InputError(f"{given or model.name} holds no .onnx file. Name the export with --onnx FILE.")
    if len(found) > 1:
        raise InputError(f"{given or model.name} holds {len(found)} exports. Name one, as in --onnx {found[0]}.")
    return found[0]


def open_parts(path: Path) -> tuple[Part, Part]:
    """For the first call, and for those after it. Most exports have one graph for both."""
    first, later = _paired(path)
    if first != later:
        return _read(first), _read(later)
    whole = _read(path)
    switches = (node for node in whole.model.graph.node if node.op_type == "If" and BRANCH_INPUT in node.input)
    if switch := next(switches, None):
        with parsing(path, "a merged decoder", "Export it again."):
            return _branch(whole, switch, "else_branch"), _branch(whole, switch, "then_branch")
    return whole, whole


def check_source(part: Part, model: Model) -> None:
    """Refuse the export of a model of another size, whose values would all look like faults."""
    table = model.graph["embed"].operation.weights().get("table")
    matrices = [weight.dims[:] for weight in part.model.graph.initializer if len(weight.dims) == 2]
    shapes = [*matrices, *(each[::-1] for each in matrices)]  # a tied table may be kept only as the head
    if table and shapes and not any(rows >= table.shape[0] and width == table.shape[1] for rows, width in shapes):
        raise InputError(
            f"{part.path} has no embedding of {model.name}'s shape, {list(table.shape)}. "
            "Pass the model that was exported as --model."
        )


def working_type(part: Part) -> str | None:
    """That of most of the weights, if it has 16 bits. The inputs and outputs are often float32 all the same."""
    types = Counter(weight.data_type for weight in part.model.graph.initializer if len(weight.dims) == 2)
    names: dict[int, str] = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
    return names.get(types.most_common(1)[0][0]) if types else None


def _paired(path: Path) -> tuple[Path, Path]:
    first = path.with_name(path.name.replace(_LATER, _FIRST))
    later = first.with_name(first.name.replace(_FIRST, _LATER))
    return (first, later) if first.is_file() and later.is_file() else (path, path)


def _read(path: Path) -> Part:
    with parsing(path, "an ONNX file", "Export or copy it again."):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.graph.output:
            raise ValueError("it has no operations or no outputs")
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    graphs = [model.graph, *(each.g for node in model.graph.node for each in node.attribute if each.HasField("g"))]
    if kind := next(
        (node.op_type for graph in graphs for node in graph.node if _QUANTISED.fullmatch(node.op_type)), ""
    ):
        raise InputError(
            f"{path} is quantised (it uses {kind}), so its weights are not those of --model. "
            "Check the float32 or float16 export that it was made from."
        )
    return Part(path, model, _follow_links(path, graphs))


def _follow_links(path: Path, graphs: Sequence[onnx.GraphProto]) -> Path:
    """The folder of the weights' files. A cache such as Hugging Face's links them and the graph into another one."""
    locations = [
        entry
        for graph in graphs
        for each in graph.initializer
        for entry in each.external_data
        if entry.key == "location"
    ]
    files = [(path.parent / entry.value).resolve() for entry in locations]
    if {file.parent for file in files} != {path.resolve().parent}:
        return path.parent
    for entry, file in zip(locations, files, strict=True):
        entry.value = file.name
    return path.resolve().parent


def _branch(whole: Part, switch: onnx.NodeProto, name: str) -> Part:
    """Values inside an If cannot be made outputs, so the branch takes its place."""
    inner = next(each.g for each in switch.attribute if each.name == name)
    model = onnx.ModelProto()
    model.CopyFrom(whole.model)
    links = [
        onnx.helper.make_node("Identity", [inside.name], [outside])
        for inside, outside in zip(inner.output, switch.output, strict=True)
        if inside.name != outside
    ]
    del model.graph.node[:]
    for node in whole.model.graph.node:
        model.graph.node.extend([*inner.node, *links] if node.output == switch.output else [node])
    model.graph.initializer.extend(inner.initializer)
    return replace(whole, model=model)
