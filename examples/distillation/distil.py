"""Keep some layers of a text classifier, and train them to give the teacher's answers.

Run it under torchrun, as run.sh does. It uses GPUs where there are some, and else the CPU.
"""

import argparse
import copy
import json
import os
from pathlib import Path

import torch
from torch.nn import functional
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

TEMPERATURE = 2.0


def student_of(teacher, kept):
    student = copy.deepcopy(teacher)
    depth = teacher.config.num_hidden_layers
    path, layers = next(
        (name, module)
        for name, module in student.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    )
    student.set_submodule(path, torch.nn.ModuleList(layers[number] for number in kept))
    student.config.num_hidden_layers = len(kept)
    return student


class Distiller(Trainer):
    def __init__(self, teacher, **arguments):
        super().__init__(**arguments)
        self.teacher = teacher.to(self.args.device).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            wanted = functional.softmax(self.teacher(**inputs).logits / TEMPERATURE, dim=-1)
        outputs = model(**inputs)
        loss = functional.cross_entropy(outputs.logits / TEMPERATURE, wanted) * TEMPERATURE**2
        return (loss, outputs) if return_outputs else loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("texts", type=Path, help="JSON Lines with a `text` field")
    parser.add_argument("student", help="the folder to write")
    parser.add_argument("--layers", default="0,2,5", help="the teacher's layers to keep")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--rate", type=float, default=5e-5)
    arguments = parser.parse_args()

    teacher = AutoModelForSequenceClassification.from_pretrained(arguments.teacher)
    tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
    length = min(128, teacher.config.max_position_embeddings)
    lines = arguments.texts.read_text(encoding="utf-8").splitlines()
    rows = [
        tokenizer(json.loads(line)["text"], truncation=True, max_length=length) for line in lines
    ]
    on_cpu = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    settings = TrainingArguments(
        arguments.student,
        num_train_epochs=arguments.epochs,
        learning_rate=arguments.rate,
        per_device_train_batch_size=16,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu else "nccl",
        save_strategy="no",
        report_to="none",
    )
    student = student_of(teacher, [int(number) for number in arguments.layers.split(",")])
    trainer = Distiller(
        teacher, model=student, args=settings, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
