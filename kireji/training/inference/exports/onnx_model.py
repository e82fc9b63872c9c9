"""`model.onnx`, with the inputs and outputs of the SavedModel. It needs the extra `kireji[onnx]`.

A windowed model takes single windows, and what must see the whole input or the whole mask is in `prepare.onnx` and
`finish.onnx`.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.data.formats.resample import best_class, resample
from kireji.data.preparation import AsGiven
from kireji.data.source import Source
from kireji.training.hardware.devices import Devices
from kireji.training.inference.exports import steps
from kireji.training.inference.exports.onnx_network import translate
from kireji.training.inference.exports.steps import Results, Value
from kireji.training.inference.trained import Trained
from kireji.training.inference.windows import sliding_window

MODEL, PREPARE, FINISH = "model.onnx", "prepare.onnx", "finish.onnx"
_OPSET, _IR_VERSION = 21, 10


class Graph(steps.Ops):
    """An ONNX graph under construction, whose values are names. A subgraph shares its parent's `numbers`."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.proto, self._numbers = onnx.GraphProto(name="kireji"), numbers or itertools.count()
        self._constants: dict[object, Value] = {}

    def apply(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Value:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"step_{next(self._numbers)}"
        self.proto.node.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def _constant(self, value: Any) -> Value:
        """Stores each array once, though mirroring uses the weights several times."""
        array = steps.as_array(value)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = name = f"constant_{next(self._numbers)}"
            self.proto.initializer.append(onnx.numpy_helper.from_array(array, name))
        return self._constants[key]

    def input(self, dtype: Any, shape: Sequence[int | str] | None, name: str = "inputs") -> Value:
        self.proto.input.append(onnx.helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return name

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.Cast(x, to=_onnx_type(dtype))

    def bilinear(self, images: Value, sides: Any, antialias: bool) -> Value:
        planes = self.Transpose(images, perm=[0, 3, 1, 2])  # Runtimes are fastest with the channels first.
        sizes, smooth = self.Concat(self.Shape(planes, end=2), sides, axis=0), int(antialias)
        resized = self.Resize(planes, "", "", sizes, mode="linear", antialias=smooth, exclude_outside=smooth)
        return self.Transpose(resized, perm=[0, 2, 3, 1])

    def until_stable(self, step: Callable[[steps.Ops, Value], Value], x: Value) -> Value:
        body = Graph(self._numbers)
        carried: list[tuple[type, Any]] = [(np.int64, []), (bool, []), (np.int32, None)]
        *_, old = [body.input(dtype, shape, f"loop_{next(self._numbers)}") for dtype, shape in carried]
        new = step(body, old)
        changed = body.cast(body.ReduceMax(body.Abs(body.Sub(new, old)), keepdims=0), bool)
        body.proto.output.extend(map(onnx.helper.make_empty_tensor_value_info, (changed, new)))
        return self.Loop("", True, x, body=body.proto)


def write(trained: Trained, folder: Path) -> None:
    source, task = trained.experiment.data, trained.experiment.task
    graph, metadata = Graph(), dict[str, Any](class_names=source.class_names())
    metadata |= {key: value for key in ("spacing", "mask_values") if (value := getattr(source, key, None))}
    if not source.windowed:
        results = steps.served(graph, _raw_input(graph, source), lambda x: _network(graph, x, trained), source, task)
        return save(graph, results, folder / MODEL, metadata)
    windows = graph.input(steps.network_dtype(source), ["batch", *source.size, source.channels])
    results = _network(graph, graph.cast(windows, np.float32), trained)
    if task.served_as == "mask":
        logits = results["outputs"]
        results = {
            "mask": steps.in_own_values(graph, graph.ArgMax(logits, axis=-1, keepdims=0), source),
            "logits": logits,
        }
    elif task.served_as == "maps":
        results, metadata["thresholds"] = {"logits": results["outputs"]}, getattr(task, "thresholds", {})
    save(graph, results, folder / MODEL, metadata | {"window": source.size, "overlap": getattr(task, "overlap", 0.5)})
    if source.preparation() not in (AsGiven(), AsGiven(in_python=True)):
        graph = Graph()
        inputs, _ = steps.prepared(
            source.preparation(), graph, graph.cast(_raw_input(graph, source), np.float32), source
        )
        save(graph, {"prepared": graph.cast(inputs, steps.network_dtype(source))}, folder / PREPARE, {})
    if getattr(task, "largest_component", ()) or source.class_values is not None:
        graph = Graph()
        mask = steps.finished(graph, graph.input(np.uint8, _free_axes(source)), source, task)
        save(graph, {"mask": mask}, folder / FINISH, {})
        log.info("Run %s on each blended mask, to get the mask that `predict` gives.", FINISH)


def _onnx_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _free_axes(source: Source) -> list[str]:
    return ["batch", *(["height", "width"] if source.rank == 2 else [f"side_{axis}" for axis in range(source.rank)])]


def _raw_input(graph: Graph, source: Source) -> Value:
    dtype, channels = steps.raw_format(source)
    return graph.input(dtype, [*_free_axes(source), channels or "bands"])


def _network(graph: Graph, inputs: Value, trained: Trained) -> Results:
    """Adds the predictor's nodes to `graph`."""
    source, task = trained.experiment.data, trained.experiment.task
    shape = (*source.size, source.channels)
    predictor = trained.predictor_on(Devices(platform="plain"))

    def forward(x: jax.Array) -> dict[str, jax.Array]:
        outputs = predictor.outputs(trained.weights, x.astype(steps.network_dtype(source)))["main"]
        return task.exported(outputs, source)

    return translate(graph, forward, inputs, shape)


def save(graph: Graph, results: Results, path: Path, metadata: dict[str, Any]) -> None:
    for name, value in results.items():
        graph.Identity(value, name=name)
        graph.proto.output.append(onnx.helper.make_empty_tensor_value_info(name))
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    model = onnx.helper.make_model(graph.proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="kireji")
    onnx.helper.set_model_props(model, {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()})
    onnx.save(onnx.shape_inference.infer_shapes(model), path)


def run(folder: Path, raw: np.ndarray) -> dict[str, np.ndarray]:
    try:
        return _run(folder, raw)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UserError(f"This model converts to ONNX that does not run, so it is not kept: {brief(error)}") from error


def _run(folder: Path, raw: np.ndarray) -> dict[str, np.ndarray]:
    """Runs the export as a user would, with the loop over windows for a model that needs one."""
    model = _session(folder / MODEL)
    metadata = {key: json.loads(text) for key, text in model.get_modelmeta().custom_metadata_map.items()}
    names = [output.name for output in model.get_outputs()]
    if "logits" not in names:
        return dict(zip(names, model.run(None, {"inputs": raw}), strict=True))

    def through(name: str, x: np.ndarray) -> np.ndarray:
        return _session(folder / name).run(None, {"inputs": x})[0] if (folder / name).exists() else x

    def logits(windows: np.ndarray) -> np.ndarray:
        return model.run(["logits"], {"inputs": windows})[0]

    slabs = sliding_window(logits, through(PREPARE, raw)[0], metadata["window"], metadata["overlap"])
    if "mask" not in names:
        return {"logits": resample(np.concatenate(list(slabs)), raw.shape[1:-1])[None]}
    labels = np.concatenate(list(slabs)).argmax(-1)
    mask = best_class((labels == label for label in range(labels.max() + 1)), raw.shape[1:-1])
    return {"mask": through(FINISH, mask[None])}


def _session(path: Path) -> Any:
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
