"""Reads metrics from standard input with Prometheus's own parser, and prints each sample."""

import sys

from prometheus_client.parser import text_fd_to_metric_families

for family in text_fd_to_metric_families(sys.stdin):
    for sample in family.samples:
        labels = (f"{key}={value}" for key, value in sample.labels.items())
        print(family.type, sample.name, *labels, int(sample.value))
