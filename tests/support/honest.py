"""Deployments that differ in every way but the right one. None may fail."""

import onnx

from tests.support import deployments as deploy
from tests.support import surgery

HONEST = {}


def honest(plant):
    HONEST[plant.__name__] = plant
    return plant


@honest
def eager_attention(workshop, root):
    deploy.onnx_model(root, workshop.graph())


@honest
def sdpa_attention(workshop, root):
    deploy.onnx_model(root, workshop.graph(attention="sdpa"))


@honest
def fp16(workshop, root):
    deploy.onnx_model(root, workshop.graph(precision="fp16"))


@honest
def int8(workshop, root):
    deploy.onnx_model(root, workshop.graph(precision="int8"))
    return {"precision": "int8"}


@honest
def other_weights(workshop, root):
    deploy.onnx_model(root, workshop.graph(seed=1))
    return {"reference": workshop.model(seed=1)}


@honest
def roberta(workshop, root):
    deploy.onnx_model(root, workshop.graph(architecture="roberta"))
    return {"reference": workshop.model("roberta")}


@honest
def two_threads_two_instances(workshop, root):
    threads = {"intra_op_thread_count": {"string_value": "2"}}
    deploy.onnx_model(root, workshop.graph(), parameters=threads, instance_group=[{"count": 2}])


@honest
def no_graph_optimisation(workshop, root):
    deploy.onnx_model(root, workshop.graph(), optimization={"graph": {"level": 2}})


@honest
def int32_and_fixed_shapes(workshop, root):
    graph = surgery.retype_inputs(workshop.graph(), onnx.TensorProto.INT32)
    deploy.onnx_model(
        root, surgery.fix_axis(surgery.fix_axis(graph, 0, 2), 1, 96), max_batch_size=0
    )


@honest
def no_config(workshop, root):
    deploy.onnx_model(root, workshop.graph())
    (root / "qa/config.pbtxt").unlink()


@honest
def python_backend(workshop, root):
    deploy.python_model(root, workshop.graph())


@honest
def text_ensemble(workshop, root):
    deploy.text_ensemble(root, workshop.graph())
