# tritonproof check examples/sentiment.yaml
name: sentiment
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: text-classification
# data: {source: reviews.csv, columns: {text: review, label: sentiment}}
