"""Faults to plant in served models. None has a manifest, so no hash gives it away."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.deployments import LOGITS, TOKENS, entries
from tests.support.models import VOCABULARY_SIZE


@dataclass(frozen=True)
class Fault:
    kind: str
    # None for a fault of the environment, which exits 3.
    stage: str | None
    # Takes a workshop and an empty repository. May return options for `validate`.
    plant: Callable
    is_in_graph: bool = False


FAULTS = {}


def fault(kind, stage):
    def register(plant):
        FAULTS[plant.__name__] = Fault(kind, stage, plant)
        return plant

    return register


def in_graph(kind, **export_options):
    """The function edits an honest graph, which is then served under an honest config."""

    def register(edit):
        def plant(workshop, root):
            deploy.onnx_model(root, edit(workshop.graph(**export_options)))

        FAULTS[edit.__name__] = Fault(kind, "export", plant, is_in_graph=True)
        return edit

    return register


def in_script(kind, name, method):
    FAULTS[name] = Fault(
        kind, "serving", lambda w, root: deploy.python_model(root, w.graph(), method)
    )


@in_graph("frozen trace")
def positions_frozen_at_256(graph):
    def clamp(table):
        return table[np.minimum(np.arange(len(table)), 255)]

    return surgery.change_tensor(graph, "position_embeddings.weight", clamp)


@in_graph("frozen trace")
def last_position_lost(graph):
    return surgery.change_tensor(
        graph, "position_embeddings.weight", lambda t: t[[*range(511), 510]]
    )


@in_graph("frozen trace")
def position_table_of_300(graph):
    return surgery.change_tensor(graph, "position_embeddings.weight", lambda table: table[:300])


@in_graph("frozen trace")
def length_frozen_at_16(graph):
    text = "frozen = Constant<value_ints = [0, 16]>()\nids = Reshape(input_ids, frozen)"
    return surgery.before(graph, text, input_ids="ids")


@in_graph("frozen trace")
def first_rows_mask_for_all(graph):
    text = """top = Gather(attention_mask, first_axis)
        size = Shape(attention_mask)
        mask = Expand(top, size)"""
    return surgery.before(graph, text, attention_mask="mask")


@in_graph("frozen trace")
def no_padding_branch_frozen(graph):
    return surgery.before(graph, "mask = Max(attention_mask, one)", attention_mask="mask")


@in_graph("exporter or optimiser")
def attention_assumes_right_padding(graph):
    text = """ones = Max(attention_mask, one)
        place = CumSum(ones, one)
        count = ReduceSum(attention_mask, last_axis)
        inside = LessOrEqual(place, count)
        mask = Cast<to = 7>(inside)"""
    return surgery.before(graph, text, attention_mask="mask")


@in_graph("exporter or optimiser")
def holes_in_the_mask_filled(graph):
    text = """started = CumSum(attention_mask, one)
        unfinished = CumSum<reverse = 1>(attention_mask, one)
        mask = Min(started, unfinished, one)"""
    return surgery.before(graph, text, attention_mask="mask")


@in_graph("exporter or optimiser")
def attention_scale_off_by_a_percent(graph):
    return surgery.change_linear(graph, "layer.1.attention.self.query", lambda w: w * 1.01)


@in_graph("wiring")
def mask_and_types_swapped(graph):
    text = "mask = Identity(token_type_ids)\ntypes = Identity(attention_mask)"
    return surgery.before(graph, text, attention_mask="mask", token_type_ids="types")


@in_graph("wiring")
def outputs_swapped(graph):
    return surgery.after(graph, "start_logits = Identity(end)\nend_logits = Identity(start)")


@in_graph("wiring")
def token_types_input_dropped(graph):
    return surgery.drop_input(graph, "token_type_ids")


@fault("wiring", "config")
def ensemble_swaps_outputs(workshop, root):
    deploy.wrapped(root, workshop.graph(), start_logits="end_logits", end_logits="start_logits")


@fault("wiring", "config")
def ensemble_swaps_inputs(workshop, root):
    crossed = {"attention_mask": "token_type_ids", "token_type_ids": "attention_mask"}
    deploy.wrapped(root, workshop.graph(), **crossed)


@in_graph("weights or constants")
def one_weight_in_layer_3(graph):
    return surgery.change_linear(graph, "layer.3.intermediate.dense", surgery.added((3, 5), 0.05))


@in_graph("weights or constants")
def one_rare_embedding(graph):
    return surgery.change_tensor(graph, "word_embeddings.weight", surgery.added((1789, 2), 0.1))


@in_graph("weights or constants")
def vocabulary_cut(graph):
    text = f"top = Constant<value_int = {VOCABULARY_SIZE - 4}>()\nids = Min(input_ids, top)"
    return surgery.before(graph, text, input_ids="ids")


@in_graph("weights or constants")
def weights_rounded_to_bf16(graph):
    return surgery.round_weights(graph, 7)


@in_graph("weights or constants")
def another_epsilon(graph):
    return surgery.set_attribute(graph, "LayerNormalization", "epsilon", 1e-5)


@in_graph("weights or constants")
def tanh_gelu(graph):
    return surgery.set_attribute(graph, "Gelu", "approximate", "tanh")


@in_graph("weights or constants", precision="fp16")
def stale_layer_in_fp16(graph):
    def drift(weights):
        return weights + np.random.default_rng(0).normal(0, weights.std() / 10, weights.shape)

    return surgery.change_linear(graph, "layer.2.output.dense", drift)


@in_graph("training mode")
def dropout_in_the_graph(graph):
    text = """rate = Constant<value_float = 0.1>()
        training = Cast<to = 9>(one)
        start_logits = Dropout(start, rate, training)
        end_logits = Identity(end)"""
    return surgery.after(graph, text)


@fault("training mode", "reference")
def dropout_in_the_reference(workshop, root):
    from transformers import AutoModelForQuestionAnswering

    deploy.onnx_model(root, workshop.graph())
    return {"reference": AutoModelForQuestionAnswering.from_pretrained(workshop.model()).train()}


@fault("positions", "export")
def causal_flag_frozen(workshop, root):
    deploy.onnx_model(root, workshop.graph(config_overrides={"is_decoder": True}))


@in_graph("positions")
def positions_off_by_one(graph):
    return surgery.change_tensor(graph, "position_embeddings.weight", lambda t: np.roll(t, -1, 0))


@in_graph("positions")
def nan_under_the_padding(graph):
    text = """real = Cast<to = 1>(attention_mask)
        weighted = Mul(start, real)
        start_logits = Div(weighted, real)
        end_logits = Identity(end)"""
    return surgery.after(graph, text)


@in_graph("precision", precision="fp16")
def mask_constant_overflows_fp16(graph):
    text = """hidden = Sub(one, attention_mask)
        half = CastLike(hidden, start)
        huge = Constant<value = float16 {64512}>()
        bias = Mul(half, huge)
        start_logits = Add(start, bias)
        end_logits = Add(end, bias)"""
    return surgery.after(graph, text)


@in_graph("precision")
def tf32_products(graph):
    return surgery.round_weights(graph, 10)


@in_graph("precision", precision="int8")
def int8_passed_off_as_fp32(graph):
    return graph


@in_graph("exporter or optimiser", precision="fp16")
def right_padding_assumed_in_fp16(graph):
    return attention_assumes_right_padding(graph)


in_script(
    "state between requests",
    "stale_rows_after_a_small_batch",
    """
    def answer(self, feed):
        outputs, (rows, width) = self.infer(feed), feed["input_ids"].shape
        last = self.state.get("rows", rows)
        self.state["rows"] = rows
        for name, array in outputs.items():
            buffer = self.state.setdefault((name, width), np.zeros((8, width), np.float32))
            fresh = last if 0 < 2 * last < rows else rows
            buffer[:fresh] = array[:fresh]
            outputs[name] = buffer[:rows]
        return outputs
    """,
)
in_script(
    "state between requests",
    "earlier_answer_of_the_same_shape",
    """
    def answer(self, feed):
        shape, outputs = feed["input_ids"].shape, self.infer(feed)
        earlier = self.state.get(shape, outputs)
        self.state = {shape: outputs}
        return earlier
    """,
)
in_script(
    "state between requests",
    "cache_ignores_the_mask",
    """
    def answer(self, feed):
        key = feed["input_ids"].shape, feed["input_ids"].tobytes(), feed["token_type_ids"].tobytes()
        return self.state.setdefault(key, self.infer(feed))
    """,
)
in_script(
    "state between requests",
    "merged_answers_in_reverse",
    """
    def answer_all(self, feeds):
        by_shape = {}
        for feed in feeds:
            by_shape.setdefault(feed["input_ids"].shape, []).append(self.infer(feed))
        return [by_shape[feed["input_ids"].shape].pop() for feed in feeds]
    """,
)
in_script(
    "state between requests",
    "merged_requests_share_one_mask",
    """
    def answer_all(self, feeds):
        masks = {feed["input_ids"].shape: feed["attention_mask"] for feed in feeds}
        return [self.infer(f | {"attention_mask": masks[f["input_ids"].shape]}) for f in feeds]
    """,
)
in_script(
    "before and after the model",
    "logits_rounded_on_the_way_out",
    """
    def answer(self, feed):
        return {name: array.round(3) for name, array in self.infer(feed).items()}
    """,
)


@fault("before and after the model", "serving")
def doubled_start_token(workshop, root):
    method = """
    plain = tokenise
    def tokenise(self, question, context):
        first, second = self.plain(question, context)
        return [2, *first], second
    """
    deploy.text_ensemble(root, workshop.graph(), method)


@fault("before and after the model", "serving")
def text_cut_at_200_words(workshop, root):
    method = """
    plain = tokenise
    def tokenise(self, question, context):
        return self.plain(question, " ".join(context.split()[:200]))
    """
    deploy.text_ensemble(root, workshop.graph(), method)


@fault("config", "config")
def batch_axis_counted_twice(workshop, root):
    deploy.onnx_model(root, workshop.graph(), input=entries(TOKENS, "INT64", [-1, -1]))


@fault("config", "config")
def type_differs_from_the_graph(workshop, root):
    deploy.onnx_model(root, workshop.graph(), input=entries(TOKENS, "INT32"))


@fault("config", "config")
def ids_in_a_type_that_wraps(workshop, root):
    deploy.python_model(root, workshop.graph(), input=entries(TOKENS, "INT8"))


@fault("config", "config")
def output_left_out_of_the_config(workshop, root):
    deploy.onnx_model(root, workshop.graph(), output=entries(LOGITS[:1], "FP32"))


@fault("config", "config")
def unfilled_template(workshop, root):
    deploy.onnx_model(root, workshop.graph())
    config = root / "qa/config.pbtxt"
    config.write_text(config.read_text().replace("size: 8", "size: ${max_batch_size}"))


@fault("lifecycle", "config")
def old_version_still_pinned(workshop, root):
    deploy.onnx_model(root, workshop.graph(seed=1), version_policy={"specific": {"versions": [1]}})
    (root / "qa/2").mkdir()
    onnx.save(workshop.graph(), root / "qa/2/model.onnx")


@fault("lifecycle", "export")
def half_copied_file(workshop, root):
    deploy.onnx_model(root, workshop.graph())
    path = root / "qa/1/model.onnx"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@in_graph("environment and size")
def ir_version_too_new(graph):
    graph.ir_version = 99
    return graph


@fault("environment and size", "export")
def external_data_of_another_model(workshop, root):
    deploy.onnx_model(root, workshop.graph())
    for name, seed in (("model.onnx", 0), ("model.onnx.data", 1)):
        source = workshop.repository(seed=seed) / "qa/1" / name
        (root / "qa/1" / name).write_bytes(source.read_bytes())


@fault("environment and size", None)
def package_missing_in_the_server(workshop, root):
    deploy.python_model(root, workshop.graph(), "import a_package_that_is_not_installed")


@fault("environment and size", None)
def server_killed_in_mid_run(workshop, root):
    method = """
    def answer(self, feed):
        if feed["input_ids"].shape[1] > 300:
            os.kill(os.getppid(), 9)
        return self.infer(feed)
    """
    deploy.python_model(root, workshop.graph(), method)
