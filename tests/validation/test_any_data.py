"""Tables, pictures and sounds against a black box."""

import io
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import soundfile
import xgboost
from PIL import Image
from skl2onnx import to_onnx
from sklearn import metrics
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import tritonproof
from tests.data.test_media_formats import examples_in
from tests.support import deployments as deploy
from tritonproof.errors import InputError
from tritonproof.references.estimators import EstimatorReference
from tritonproof.tasks.recorded import Outputs
from tritonproof.tasks.signature.answers import Answer, Scoring
from tritonproof.tasks.signature.tables import ColumnBinding
from tritonproof.tasks.vision.images import made_up_picture
from tritonproof.tensors import TensorInfo

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

NUMBERS = ["Age", "income", "debt ratio", "years"]


@pytest.fixture
def loans():
    random = np.random.default_rng(0)
    table = pandas.DataFrame(random.normal(3, 1, (80, 4)).astype(np.float32), columns=NUMBERS)
    table["home type"] = random.choice(["rent", "own", "with family"], 80)
    risk = table[NUMBERS] @ [1, -2, 3, 0.5]
    table["label"] = np.where(risk + random.normal(0, 2, 80) > 7.5, "late", "paid")
    table.loc[::7, "income"] = np.nan
    table.loc[::9, "home type"] = np.nan
    # The file's order is not that of fitting.
    table[["label", "years", "home type", "income", "Age", "debt ratio"]].to_csv("loans.csv")
    return table


def script(root, body, inputs, outputs, **config):
    answer = f"def answer(self, feed):\n    import io\n    {body}"
    deploy.python_model(root, None, answer, name="m", input=inputs, output=outputs, **config)


def pipeline_of(loans, gap):
    words = make_pipeline(
        SimpleImputer(missing_values=gap, strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore"),
    )
    steps = [
        ("n", make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        ("w", words, ["home type"]),
    ]
    features = loans.drop(columns="label").fillna({"home type": gap})
    return make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(
        features, loans["label"]
    ), features


@pytest.mark.slow
def test_pipeline_with_text_and_gaps_is_checked_from_its_csv(root, loans):
    model, features = pipeline_of(loans, gap="")
    graph = to_onnx(
        model,
        features[:1].astype({"home type": object}),
        options={"zipmap": False},
        target_opset=17,
    )
    deploy.onnx_model(root, graph, "m", max_batch_size=0)
    report = tritonproof.validate("m", reference=model, data="loans.csv")
    report.assert_passed()
    chosen = model.predict(features)
    assert report.metrics["served"] == pytest.approx(
        {
            "accuracy": 100 * metrics.accuracy_score(loans["label"], chosen),
            "macro_f1": 100 * metrics.f1_score(loans["label"], chosen, average="macro"),
            "roc_auc": 100
            * metrics.roc_auc_score(loans["label"], model.predict_proba(features)[:, 1]),
        }
    )

    # Fitted on NaN, it fills a gap that this graph takes for an unknown word.
    graph = to_onnx(
        pipeline_of(loans, gap="?")[0],
        features[:1].astype({"home type": object}),
        options={"zipmap": False},
        target_opset=17,
    )
    deploy.onnx_model(root, graph, "m", max_batch_size=0)
    report = tritonproof.validate(
        "m", reference=pipeline_of(loans, gap=np.nan)[0], data="loans.csv"
    )
    assert {each["name"]: each["status"] for each in report.checks}["data"] == "fail"


@pytest.mark.slow
def test_xgboost_is_checked_from_its_csv_against_fil(root, loans):
    def serve(columns):
        fitted = xgboost.XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1)
        fitted.fit(loans[columns], loans["label"] == "paid")
        settings = {
            "model_type": "xgboost_json",
            "is_classifier": "true",
            "predict_proba": "true",
            "threshold": "0.5",
        }
        config = {"backend": "fil", "max_batch_size": 16, "instance_group": [{"kind": "KIND_CPU"}]}
        config |= {
            "input": deploy.entries(["input__0"], "FP32", [4]),
            "output": deploy.entries(["output__0"], "FP32", [2]),
        }
        config["parameters"] = {key: {"string_value": value} for key, value in settings.items()}
        deploy.write_config(root / "m", config)
        fitted.get_booster().save_model(root / "m/1/xgboost.json")
        return fitted

    model = serve(NUMBERS)
    options = {"reference": model, "data": "loans.csv", "task_options": {"classes": "late,paid"}}
    report = tritonproof.validate("m", **options)
    report.assert_passed()
    assert "fitted on: age, income, debt_ratio, years" in " ".join(report.notes)
    assert report.metrics["served"]["accuracy"] == pytest.approx(
        100 * model.score(loans[NUMBERS], loans["label"] == "paid")
    )

    serve(["Age", "debt ratio", "income", "years"])
    hints = tritonproof.validate("m", **options).diagnosis["hints"]
    assert (
        "The columns of 'input__0' are in the wrong order: income and debt_ratio are swapped."
        in hints
    )


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ([0, 1, 2, 3], None),
        ([2, 1, 3, 0], "takes them as years, income, age, debt_ratio."),
        ([1, 2, 0, 3], "takes them as debt_ratio, age, income, years."),
    ],
)
def test_regression_has_its_metrics_and_a_wrong_order_is_named(
    root, in_process, loans, order, words
):
    loans = loans.dropna().assign(
        label=lambda own: own["Age"] * own["years"] + own["income"] - own["debt ratio"] ** 2
    )
    loans.to_csv("loans.csv", sep=";", decimal=",", index=False)
    model = LinearRegression().fit(loans[NUMBERS].astype(float), loans["label"])
    weights = f"np.array({model.coef_[:, None].tolist()})"
    body = f"return {{'y': feed['x'][:, {order}] @ {weights} + {model.intercept_}}}"
    script(root, body, deploy.entries("x", "FP32", [4]), deploy.entries("y", "FP64", [1]))
    report = tritonproof.validate("m", reference=model, data="loans.csv", exhaustive=True)
    assert report.verdict == ("fail" if words else "pass"), str(report)
    assert not words or words in " ".join(report.diagnosis["hints"])
    given = (loans["label"], model.predict(loans[NUMBERS]))
    wanted = {
        "r2": 100 * metrics.r2_score(*given),
        "mae": metrics.mean_absolute_error(*given),
        "rmse": metrics.root_mean_squared_error(*given),
    }
    assert report.metrics["reference"] == pytest.approx(wanted, rel=1e-4)


def sent(text, *inputs, wanted=(), categories=None):
    Path("rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    rows = examples_in("rows.csv")
    columns = ColumnBinding.of(rows[0].table, inputs, wanted, "", categories or {})
    requests = map(columns.request, rows)
    return [
        [a.tolist()[0] for a in each.arrays(each.steps[0], inputs, True).values()]
        for each in requests
    ]


PAIR = TensorInfo("x", "FP64", (-1, 2))


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1234.5,\n-2,1\n",
        ",a,b,label\r\n0,1234.5,NA,y\r\n1,-2,TRUE,n\r\n",
        'Loans,,\n,,\nid,a,b\n7,"1,234.50",#N/A\n8,-2,1\n',
        "a;b\n1.234,5;\n-2;1,0\n",
        "a\tb\n1 234,5\tnan\n\u22122\t1\n".encode("utf-16"),
        "0,1\n1234.5,\n-2,1\n",
    ],
)
def test_table_is_the_same_however_it_was_saved(text):
    np.testing.assert_equal(sent(text, PAIR), [[[1234.5, np.nan]], [[-2, 1]]])


def test_columns_go_by_name_and_then_by_type():
    inputs = (TensorInfo("n_kids", "INT64", (-1, 1)), PAIR, TensorInfo("w", "BYTES", (-1, 2)))
    text = "a,city,N Kids,b,zip\n1,Rome,9007199254740993,2,\n3,,0,4,x1\n"
    assert sent(text, *inputs) == [
        [[9007199254740993], [1, 2], ["Rome", ""]],
        [[0], [3, 4], ["", "x1"]],
    ]
    assert sent("a,b\n1,2\n", PAIR, wanted=["B", "a"]) == [[[2, 1]]]
    assert sent('v,c\n"[1, 2]",u\n', PAIR) == [[[1, 2]]]
    assert sent("5,6\n7,8\n", PAIR) == [[[5, 6]], [[7, 8]]]


def test_names_that_differ_in_punctuation_are_other_columns():
    assert sent("C,C++,C#\n1,2,3\n", PAIR, wanted=["C#", "C++"]) == [[[3, 2]]]


def test_text_that_looks_like_a_number_does_not_set_the_decimal_mark():
    text = 'a,b,city\n1.234,2.500,"3,4"\n5.125,7.250,Oslo\n1.000,2.000,Rome\n'
    assert sent(text, PAIR)[0] == [[1.234, 2.5]]


def test_estimator_gets_its_categories_as_pandas_read_them():
    Path("fit.csv").write_text(text := "u,v,work,home\n1,2, Private,own\n3,4, State,NA\n")
    table = pandas.read_csv("fit.csv")
    steps = [("n", StandardScaler(), ["u", "v"]), ("w", OneHotEncoder(), ["work", "home"])]
    model = make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(table, [0, 1])
    reference = EstimatorReference(model, "m", None)
    rows = sent(text, PAIR, TensorInfo("w", "BYTES", (-1, 2)), categories=reference.categories)
    numbers, words = map(np.array, zip(*rows, strict=True))
    given = reference.run({"x": numbers, "w": words})
    assert given["probabilities"] == pytest.approx(model.predict_proba(table))


@pytest.mark.parametrize("classes", [(1, 2, 3), (-1, 1), (0, 1, 2)])
def test_scores_stand_for_the_labels_in_rising_order(classes):
    scoring = Scoring.of(classes, None)
    for scores, label in zip(np.eye(len(classes)), classes, strict=True):
        answer = Answer.read({"p": scores}, Outputs.of({"p": scores}))
        assert scoring.score(label, answer) == {"accuracy": 1}


@pytest.mark.parametrize(
    ("text", "info", "words"),
    [
        ("1.5,2.5,Rome\n3.5,4,Oslo\n", PAIR, "Add a first row that names the columns"),
        ("a,b,c\n1,2,3\n", PAIR, "takes 2 values in a row.*--column label=NAME"),
        ('a,b\n"1,234",2\n', PAIR, "rows.csv:2.*may have a decimal comma"),
        ("a,b\n1,2\n3,x\n", PAIR, "rows.csv:3.*'x' is no number"),
        ("a,b\n1,\n", TensorInfo("x", "INT32", (-1, 2)), "'b' is empty"),
        ("a,b\n1,2.5\n", TensorInfo("x", "INT32", (-1, 2)), "INT32 cannot"),
    ],
)
def test_table_that_does_not_fit_is_refused(text, info, words):
    with pytest.raises(InputError, match=words):
        sent(text, info)


@pytest.fixture
def photos():
    random = np.random.default_rng(0)
    for number in range(6):
        picture = np.array(made_up_picture(random, 60, 40)) // 2
        picture[..., number % 2] += 120
        folder = Path("photos", ["red", "green"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")
    return {
        "data": "photos",
        "limits": {"max_length": 100},
        "task_options": {"classes": "red,green,blue"},
    }


@pytest.mark.parametrize(
    ("kind", "dims", "rows", "means"),
    [
        ("FP32", [3, 24, 24], 8, "x.mean(axis=(2, 3))"),
        ("UINT8", [-1, -1, 3], 8, "x.mean(axis=(1, 2))"),
        ("UINT8", [-1, -1, 3], 0, "x.mean(axis=(0, 1))"),
        ("FP32", [-1, 3, 24, 24], 0, "x.mean(axis=(2, 3))"),
    ],
)
def test_folder_of_pictures_is_bound_to_pixels(root, in_process, photos, kind, dims, rows, means):
    outputs = deploy.entries("y", "FP64", [-1, 3] if len(dims) == 4 else [3])
    body = f"x = feed['x'].astype(float); return {{'y': {means}}}"
    script(
        root,
        body,
        deploy.entries("x", kind, dims),
        outputs,
        max_batch_size=rows,
        dynamic_batching=None,
    )
    report = tritonproof.validate(
        "m", reference=eval(f"lambda x: {means.replace('x.', 'x.astype(float).')}"), **photos
    )
    report.assert_passed()
    assert report.metrics["served"]["accuracy"] == 100


def test_script_that_ignores_a_files_form_fails_and_its_picture_is_shown(root, in_process, photos):
    def reference(file):
        pictures = (Image.open(io.BytesIO(each)).convert("RGB") for each in file[:, 0])
        return np.array([np.asarray(each).mean(axis=(0, 1)) for each in pictures])

    opened = "np.resize(np.atleast_3d(Image.open(io.BytesIO(each))).mean(axis=(0, 1)), 3)"
    means = f"np.array([{opened} for each in feed['file'][:, 0]])"
    body = f"from PIL import Image; return {{'y': {means}}}"
    script(root, body, deploy.entries(["file"], "STRING", [1]), deploy.entries("y", "FP64", [3]))
    report = tritonproof.validate("m", reference=reference, **photos)
    assert [each["name"] for each in report.checks if each["status"] == "fail"] == ["preprocessing"]
    assert len(report.pictures) == 1


def test_manifest_of_sounds_is_bound_to_samples_and_their_length(root, in_process):
    loud = np.random.default_rng(0).normal(0, 0.2, 8000)
    soundfile.write("a.wav", np.concatenate([loud, loud / 100]), 8000)
    lines = [
        {"audio_filepath": "a.wav", "offset": n, "duration": 1, "text": "loud"} for n in (0, 1)
    ]
    Path("manifest.json").write_text("\n".join(map(json.dumps, lines)))
    words = "np.where(np.abs(WAV).sum(axis=1, keepdims=True) / WAV_LENS > 0.05, 'loud', 'soft')"
    inputs = deploy.entries(["WAV"], "FP32") + deploy.entries(["WAV_LENS"], "INT32", [1])
    body = (
        f"WAV, WAV_LENS = feed['WAV'], feed['WAV_LENS']; return {{'text': {words}.astype(object)}}"
    )
    script(root, body, inputs, deploy.entries(["text"], "STRING", [1]))
    reference = eval(f"lambda WAV, WAV_LENS: {words}")
    report = tritonproof.validate(
        "m", reference=reference, data="manifest.json", limits={"max_length": 20_000}
    )
    report.assert_passed()
    assert report.metrics["served"]["wer"] == 50
