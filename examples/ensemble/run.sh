#!/usr/bin/env bash
# Builds the ensemble in ./ensemble-example, and validates it with its bug and then without.
# The argument, if any, is another DistilBERT that gives NEGATIVE or POSITIVE.
set -euo pipefail
model=${1:-distilbert/distilbert-base-uncased-finetuned-sst-2-english}
repository=ensemble-example

mkdir -p $repository/sentiment/1
cp -r "$(dirname "$0")"/models/* $repository
tritonproof export "$model" --name network --repository $repository
python -c 'import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).backend_tokenizer.save(sys.argv[2])' \
  "$model" $repository/tokenise/1/tokenizer.json

echo "With the bug:"
tritonproof validate sentiment --repository $repository --reference "$model" || [ $? = 1 ]

echo "Mended:"
sed -i 's/MAX_TOKENS = 96/MAX_TOKENS = 512/' $repository/tokenise/1/model.py
tritonproof validate sentiment --repository $repository --reference "$model"
