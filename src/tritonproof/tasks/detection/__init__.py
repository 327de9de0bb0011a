"""Detectors: their boxes in any layout, how two sets are compared, and COCO's metrics."""
