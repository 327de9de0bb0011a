#!/usr/bin/env bash
# Builds the detector in ./detector-example, and validates it with its mistake and then without.
set -euo pipefail
here=$(dirname "$0")
repository=detector-example/models

mkdir -p $repository/detector/1
cp -r "$here"/models/* $repository
python "$here/build.py" $repository detector-example/data

validate() {
  tritonproof validate detector --repository $repository --reference "$here/reference.py:build" \
    --task object-detection --data detector-example/data/instances.json "$@"
}

echo "With the mistake:"
validate --report-dir detector-example/report || [ $? = 1 ]

echo "Mended:"
sed -i 's|rows\[:, :4\] / scale - (left, top, left, top)|(rows[:, :4] - (left, top, left, top)) / scale|' \
  $repository/suppress/1/model.py
validate
