"""`model.onnx`, with the inputs and outputs of the SavedModel. It needs the extra `kireji[onnx]`.

The predictor goes through jax2onnx. A windowed model takes one window, and `prepare.onnx` readies the whole input.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import jaxpr_as_fun

from kireji.common.errors import UserError, brief
from kireji.data.formats.resample import best_class
from kireji.data.preparation import AsGiven, FromValues
from kireji.data.source import Source
from kireji.training.hardware.devices import Devices
from kireji.training.inference.exports import onnx_steps
from kireji.training.inference.exports.onnx_steps import FLOAT, Graph, Results, Value
from kireji.training.inference.trained import Trained
from kireji.training.inference.windows import sliding_window

MODEL, PREPARE = "model.onnx", "prepare.onnx"
_OPSET, _IR_VERSION = 21, 10


def write(trained: Trained, folder: Path) -> None:
    source, task = trained.experiment.data, trained.experiment.task
    graph = Graph()
    if source.windowed:
        raw = _input(graph, _window_type(source), ["batch", *source.size, source.channels])
        results = _network(graph, raw, trained)
        _write_preparation(source, folder / PREPARE)
    else:
        raw = _raw_input(graph, source)
        inputs, undo = onnx_steps.prepared(source.preparation(), graph, raw, source)
        results = undo(_network(graph, inputs, trained))
    metadata: dict[str, Any] = {"class_names": source.class_names()}
    if source.windowed:
        metadata |= {"window": source.size, "overlap": getattr(task, "overlap", 0.5)}
    metadata |= {key: value for key in ("spacing", "mask_values") if (value := getattr(source, key, None))}
    _save(graph, onnx_steps.ending(task.served_as, graph, results, raw, source), folder / MODEL, metadata)


def _write_preparation(source: Source, path: Path) -> None:
    if source.preparation() in (AsGiven(), AsGiven(in_python=True)):
        return
    graph = Graph()
    inputs, _ = onnx_steps.prepared(source.preparation(), graph, _raw_input(graph, source), source)
    _save(graph, {"prepared": graph.Cast(inputs, to=_onnx_type(_window_type(source)))}, path, {})


def _window_type(source: Source) -> type[np.generic]:
    return source.pixel_type if source.pixels else np.float32


def _onnx_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _raw_input(graph: Graph, source: Source) -> Value:
    preparation = source.preparation()
    sides = ["height", "width"] if source.rank == 2 else [f"side_{axis}" for axis in range(source.rank)]
    if isinstance(preparation, FromValues):
        dtype = np.float32 if preparation.window else np.uint8
        return _input(graph, dtype, ["batch", *sides, preparation.file_bands or "bands"])
    return _input(graph, _window_type(source), ["batch", *sides, source.channels])


def _input(graph: Graph, dtype: Any, shape: Sequence[int | str]) -> Value:
    graph.proto.input.append(onnx.helper.make_tensor_value_info("inputs", _onnx_type(dtype), shape))
    return graph.Cast("inputs", to=FLOAT)


def _network(graph: Graph, inputs: Value, trained: Trained) -> Results:
    """Adds the predictor's nodes to `graph`."""
    source, task = trained.experiment.data, trained.experiment.task
    shape = (*source.size, source.channels)
    predictor = trained.predictor_on(Devices(platform="plain"))

    def forward(x: jax.Array) -> dict[str, jax.Array]:
        outputs = predictor.outputs(trained.weights, x[None].astype(_window_type(source)))["main"]
        return {name: batch[0] for name, batch in task.exported(outputs, source).items()}

    # The converter patches JAX's functions, so it gets only the primitives of a finished trace.
    traced, results = jax.make_jaxpr(forward, return_shape=True)(jax.ShapeDtypeStruct(shape, np.float32))
    try:
        model = jax2onnx.to_onnx(jaxpr_as_fun(traced), [shape], opset=_OPSET)
    except Exception as error:  # The converter has no error type of its own for what it lacks.
        raise UserError(f"This model cannot be written as ONNX: {brief(error)}") from error

    # It fails on a free batch size in steps as common as padding. So a Scan takes the examples one by one.
    body = onnx.compose.add_prefix_graph(model.graph, "network/")
    outputs = {name: f"scanned/{name}" for name in sorted(results)}
    graph.proto.node.append(onnx.helper.make_node("Scan", [inputs], [*outputs.values()], body=body, num_scan_inputs=1))
    return outputs


def _save(graph: Graph, results: Results, path: Path, metadata: dict[str, Any]) -> None:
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
    """As a user would, with the loop over windows for a model that needs one."""
    model = _session(folder / MODEL)
    metadata = {key: json.loads(text) for key, text in model.get_modelmeta().custom_metadata_map.items()}
    names = [output.name for output in model.get_outputs()]
    if "logits" not in names:
        return dict(zip(names, model.run(None, {"inputs": raw}), strict=True))
    (inputs,) = _session(folder / PREPARE).run(None, {"inputs": raw}) if (folder / PREPARE).exists() else [raw]

    def logits(windows: np.ndarray) -> np.ndarray:
        return model.run(["logits"], {"inputs": windows})[0]

    labels = np.concatenate(list(sliding_window(logits, inputs[0], metadata["window"], metadata["overlap"]))).argmax(-1)
    return {"mask": best_class((labels == label for label in range(labels.max() + 1)), raw.shape[1:-1])[None]}


def _session(path: Path) -> Any:
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
