apiVersion: v2
name: pmuscope
description: CPU performance counters, latency histograms and hot functions for every pod
type: application
version: 0.1.0
appVersion: 0.1.0
