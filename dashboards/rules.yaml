groups:
  - name: pmuscope.records
    rules:
      # Of two sessions, each cgroup's figures come from the one that saw most.
      - record: cgroup_session:pmuscope_sampled_cpu_seconds:best_rate15m
        expr: |
          topk by (node, cgroup) (1, sum by (node, cgroup, session) (
            rate(pmuscope_function_cpu_seconds_total{cgroup!="/", cpu="", function!="[unsampled]"}[15m])
          ))
      # A cgroup is left out if it lies in another of the same workload or unit, whose figures include it.
      - record: cgroup:pmuscope_nested_in_own_service:info
        expr: |
          group by (node, cgroup) (
            (pmuscope_cgroup_nesting_info * on (node, cgroup) group_left (workload, pod, unit, container)
              topk by (node, cgroup) (1, group by (node, cgroup, workload, pod, unit, container) (pmuscope_function_cpu_seconds_total))
            ) and on (node, parent, workload, pod, unit)
            label_replace(group by (node, cgroup, workload, pod, unit) (pmuscope_function_cpu_seconds_total), "parent", "$1", "cgroup", "(.*)")
          )
      # What has neither a workload nor a unit goes by its pod, else its container, else its cgroup.
      - record: workload_function:pmuscope_function_cpu_seconds:rate15m
        expr: |
          sum by (namespace, workload, unit, function, module) (
            label_replace(
              label_join(
                rate(pmuscope_function_cpu_seconds_total{cgroup!="/", cpu=""}[15m])
                  and on (node, cgroup, session) cgroup_session:pmuscope_sampled_cpu_seconds:best_rate15m
                  unless on (node, cgroup) cgroup:pmuscope_nested_in_own_service:info,
                "names", ";", "workload", "unit", "pod", "container", "cgroup"
              ),
              "workload", "$1", "names", ";;+([^;]+).*"
            )
          )
      - record: workload:pmuscope_instructions_per_cycle:rate5m
        expr: |
          sum by (namespace, workload, revision) (rate(pmuscope_cgroup_events_total{group="ipc", event="instructions", workload!=""}[5m]))
          / (sum by (namespace, workload, revision) (rate(pmuscope_cgroup_events_total{group="ipc", event="cycles", workload!=""}[5m])) > 0)
      # Sessions sample a part of the time, so their seconds are divided by the time that they were active.
      - record: cgroup:pmuscope_runqueue_waiting_tasks:rate15m
        expr: |
          (rate(pmuscope_runqueue_latency_seconds_sum{cgroup!="/"}[15m]) or histogram_sum(rate(pmuscope_runqueue_latency_seconds{cgroup!="/"}[15m])))
          / on (node, instance, session) group_left () (rate(pmuscope_session_active_seconds_total[15m]) > 0)
      - record: cgroup:pmuscope_runqueue_caused_tasks:rate15m
        expr: |
          rate(pmuscope_runqueue_caused_seconds_total{cgroup!="/"}[15m])
          / on (node, instance, session) group_left () (rate(pmuscope_session_active_seconds_total[15m]) > 0)
      - record: cgroup:pmuscope_runqueue_throttled:rate15m
        expr: |
          rate(pmuscope_runqueue_throttled_seconds_total[15m])
          / on (node, instance, session) group_left () (rate(pmuscope_session_active_seconds_total[15m]) > 0)

  - name: pmuscope.alerts
    rules:
      - alert: PmuscopeHotFunction
        expr: |
          workload_function:pmuscope_function_cpu_seconds:rate15m{function!~"\\[(other|unknown|unsampled)\\]"}
          / on (namespace, workload, unit) group_left ()
          (sum by (namespace, workload, unit) (workload_function:pmuscope_function_cpu_seconds:rate15m) > 0.1)
          > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.function }} takes {{ $value | humanizePercentage }} of the CPU of {{ $labels.workload }}{{ $labels.unit }}"
          status_page: "/#function={{ $labels.function | urlquery }}&module={{ $labels.module | urlquery }}"
      - alert: PmuscopeStarvedOfCpu
        expr: cgroup:pmuscope_runqueue_waiting_tasks:rate15m > 0.5 unless cgroup:pmuscope_runqueue_throttled:rate15m > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cgroup }} waits for a CPU on {{ $labels.node }}, and not because of its own limit"
      - alert: PmuscopeSourceDown
        expr: pmuscope_source_state{state=~"denied|failed"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} is {{ $labels.state }} on {{ $labels.node }}; the status page has the remedy"
      - alert: PmuscopeShedding
        expr: increase(pmuscope_dropped_total{reason=~"series_limit|cgroup_limit"}[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is over its {{ $labels.reason }}"
      - alert: PmuscopeConfigRefused
        expr: pmuscope_config_last_reload_successful == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} refused its new config and runs the old one"
      - alert: PmuscopeDown
        expr: up{job="pmuscope"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the agent at {{ $labels.instance }} does not answer"
      # An agent that only pushes has no `up`. This also fires for an hour after such a node is taken away.
      - alert: PmuscopeSilent
        expr: |
          group by (node) (last_over_time(pmuscope_build_info[1h]) unless on (job, instance) last_over_time(up[1h]))
          unless on (node) pmuscope_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "the agent on {{ $labels.node }} has stopped pushing"
