"""Tracing a PyTorch network to an ONNX graph."""

import logging
import warnings
from typing import Any

import torch
from torch import nn
from torch.export import Dim

from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.errors import UserError
from mmtiny.inference.backends.base import INPUT_NAME, OUTPUT_NAMES
from mmtiny.io.preprocessing import SIZE_DIVISOR
from mmtiny.utils.process import pause_gc

OPSET = 18
# The sizes differ from each other and from 1, so that tracing specializes none of them.
TRACED_SHAPE = (2, 5 * SIZE_DIVISOR, 7 * SIZE_DIVISOR)


@pause_gc()
def trace_network(network: nn.Module, channels: int) -> Any:
    """Return an `onnx.ModelProto` of standard operators, from a `network` on the CPU.

    The batch size is dynamic, and the height and width are any multiples of `SIZE_DIVISOR`.
    """
    import_without_telemetry("onnxscript")
    example_input = torch.zeros(*TRACED_SHAPE, channels, dtype=torch.uint8)
    dynamic_axes = {0: Dim("batch"), 1: SIZE_DIVISOR * Dim("rows"), 2: SIZE_DIVISOR * Dim("columns")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network.eval(),
                (example_input,),
                input_names=[INPUT_NAME],
                output_names=OUTPUT_NAMES,
                opset_version=OPSET,
                dynamic_shapes=(dynamic_axes,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"This network has a module that cannot be exported: {cause}") from error
    assert program is not None
    model: Any = program.model_proto
    graph = model.graph
    # The exporter records each node's stack trace, which contains local paths.
    for proto in (model, graph, *graph.node, *graph.value_info, *graph.input, *graph.output):
        del proto.metadata_props[:]
    if custom_operators := {node.op_type for node in graph.node if node.domain not in ("", "ai.onnx")}:
        raise UserError(
            f"This network needs non-standard ONNX operators: {', '.join(sorted(custom_operators))}."
        )
    return model
