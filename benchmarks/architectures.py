"""Check a tiny random model of each common architecture, and write the table of the results."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import tritonproof
from tests.support import architectures

CLASSIFIER = "ForSequenceClassification"
CAUSAL = "ForCausalLM"
PICTURES = "ForImageClassification"
SEQ2SEQ = "ForConditionalGeneration"
# Each family with the head that it is best known for. The order is a judgement of how much they
# are used, and no count.
ARCHITECTURES = {
    "bert": "ForMaskedLM",
    "llama": CAUSAL,
    "qwen2": CAUSAL,
    "qwen3": CAUSAL,
    "roberta": CLASSIFIER,
    "distilbert": CLASSIFIER,
    "xlm-roberta": "ForTokenClassification",
    "mpnet": "Model",
    "gpt2": CAUSAL,
    "vit": PICTURES,
    "clip": "Model",
    "timm_wrapper": PICTURES,
    "whisper": SEQ2SEQ,
    "wav2vec2": "ForCTC",
    "t5": SEQ2SEQ,
    "mistral": CAUSAL,
    "gemma3_text": CAUSAL,
    "electra": "ForQuestionAnswering",
    "deberta-v2": CLASSIFIER,
    "modernbert": "ForMaskedLM",
    "bart": SEQ2SEQ,
    "marian": "MTModel",
    "dinov2": "Model",
    "resnet": PICTURES,
    "phi3": CAUSAL,
    "gemma2": CAUSAL,
    "mixtral": CAUSAL,
    "qwen3_moe": CAUSAL,
    "deepseek_v3": CAUSAL,
    "opt": CAUSAL,
    "siglip": "Model",
    "detr": "ForObjectDetection",
    "segformer": "ForSemanticSegmentation",
    "albert": CLASSIFIER,
    "gpt_neox": CAUSAL,
    "mt5": SEQ2SEQ,
    "swin": PICTURES,
    "convnext": PICTURES,
    "hubert": CLASSIFIER,
    "audio-spectrogram-transformer": "ForAudioClassification",
    "camembert": "ForTokenClassification",
    "longformer": "ForQuestionAnswering",
    "phi": CAUSAL,
    "bloom": CAUSAL,
    "falcon": CAUSAL,
    "qwen2_moe": CAUSAL,
    "granite": CAUSAL,
    "olmo2": CAUSAL,
    "starcoder2": CAUSAL,
    "gptj": CAUSAL,
    "pegasus": SEQ2SEQ,
    "wavlm": "ForCTC",
    "yolos": "ForObjectDetection",
    "mobilenet_v2": PICTURES,
    "beit": PICTURES,
    "mamba": CAUSAL,
}


def row(model_type: str, folder: Path) -> tuple[str, str, str]:
    """Check one architecture with no flags, and return its task, its verdict and any remark."""
    model = folder / model_type
    architectures.save(model, model_type, ARCHITECTURES[model_type])
    try:
        report = tritonproof.check(model, repository=folder / "repository", cache=False)
    except tritonproof.TritonproofError as error:
        return "", "refused", str(error).splitlines()[0].replace(str(model), "it")
    print(report, file=sys.stderr)
    method = re.search(r"exported with (.*)\.", "\n".join(report.notes))
    remark = (method[1] if method else "") if report.verdict == "pass" else report.summary
    return report.to_dict()["reference"]["task"], report.verdict, remark


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="model types; by default all")
    chosen = parser.parse_args().only or ARCHITECTURES
    print(
        "| Architecture | Task | Verdict | Exported with, if not `torch.export` alone; or why not |"
    )
    print("|---|---|---|---|")
    passed = 0
    for model_type in chosen:
        with tempfile.TemporaryDirectory() as folder:
            task, verdict, remark = row(model_type, Path(folder))
        passed += verdict == "pass"
        print(f"| `{model_type}` | {task} | {verdict} | {remark} |", flush=True)
    print(f"\n{passed} of {len(chosen)} pass.")


if __name__ == "__main__":
    main()
