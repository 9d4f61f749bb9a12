#!/usr/bin/env python3
"""Writes the Grafana dashboards into a folder: tools/dashboards.py dashboards"""

import json
import sys
from pathlib import Path

from grafana import Panel, choice_variable, dashboard, label_variables, to_dashboard, to_status_page
from promql import (
    ANY_CGROUP,
    CHOOSERS,
    CHOSEN,
    COUNTS,
    NODE,
    RUNS,
    WHOLE,
    cores,
    events,
    function_seconds,
    grown,
    ipc,
    once,
    one_session,
    outermost,
    per_active_second,
    quantile,
    top,
    total,
)

# A cgroup is ranked by itself, so one that lies in another is never added to it.
OWNER = "namespace, pod, container, unit, cgroup"
NAME = "{{namespace}} {{pod}} {{container}}{{unit}}"
FUNCTION = "function, module"
RUNQUEUE = "pmuscope_runqueue_latency_seconds"
NEEDS_PMU = " Needs a hardware PMU."
TO_FUNCTIONS = to_dashboard("Its hot functions", "functions", "cgroup")
TO_WAITS = to_dashboard("What it waits on", "waits", "cgroup")


def ranked(query: str, by: str = OWNER) -> str:
    """The top ten cgroups. One with no other name gets its path as `unit`, which legends show."""
    named = f'label_join({top(query, by)}, "names", ";", "pod", "container", "unit", "cgroup")'
    return f'label_replace({named}, "unit", "$1", "names", ";;;(.*)")'


def by_service(span: str) -> list[str]:
    """The cores of each cgroup that is, or belongs to, a workload; and of the others."""
    return [outermost(cores(f"{ANY_CGROUP}, {matcher}", span)) for matcher in ('workload!=""', 'workload=""')]


def fleet() -> list[Panel]:
    per_node = [to_dashboard("Workloads on this node", "workloads", "node")]
    bandwidth = f'pmuscope_derived{{group="memory-bandwidth", {NODE}}}'
    waiting = one_session(per_active_second(total("sum", RUNQUEUE, WHOLE)))
    in_workloads, others = by_service(COUNTS)
    return [
        Panel("Nodes", "Agents by CPU model.", "short",
              {"{{cpu_model}}": f"count by (cpu_model) (pmuscope_host_info{{{NODE}}})"}, "stat", 24),
        Panel("Busiest Kubernetes workloads", "In cores, over all their pods.", "short",
              {"{{namespace}} {{workload}}": top(in_workloads, "namespace, workload")},
              links=[to_dashboard("Its pods", "workloads", "namespace", "workload")]),
        Panel("Busiest services and other containers", "In cores, over all nodes.", "short",
              {NAME: ranked(others)}, links=[to_dashboard("This one", "workloads", "cgroup")]),
        Panel("CPU used by containers and services", "In cores.", "short",
              {"{{node}}": top(outermost(cores(ANY_CGROUP)), "node")}, links=per_node),
        Panel("Tasks waiting for a CPU", "The mean number of tasks that could run but had no CPU.", "short",
              {"{{node}}": top(waiting, "node")}, links=[to_dashboard("Waits on this node", "waits", "node")]),
        Panel("Context switches", "A second, for the busiest nodes.", "ops",
              {"{{node}}": top(events("cpu", "context-switches", NODE), "node")}),
        Panel("Page faults", "A second, for the busiest nodes.", "ops",
              {"{{node}}": top(events("cpu", "page-faults", NODE), "node")}),
        Panel("Instructions per cycle", "The ten nodes with the lowest." + NEEDS_PMU, "short",
              {"{{node}}": f"bottomk(10, {ipc('cpu', NODE, 'node')})"}, width=8, links=per_node),
        Panel("Top-down, level 1", "Where issue slots go, as a mean over nodes. Needs `preset: topdown`.",
              "percentunit", {"{{metric}}": f'avg by (metric) (pmuscope_derived{{group="topdown", {WHOLE}}})'}, width=8),
        Panel("Memory bandwidth", "Reads and writes together. Needs `preset: memory-bandwidth`.", "Bps",
              {"{{node}} socket {{socket}}": top(bandwidth, "node, socket")}, width=8),
        Panel("Uncore events", "A second, of every group that counts a PMU outside the cores.", "ops",
              {"{{node}} {{group}} {{event}}":
               top(f"rate(pmuscope_uncore_events_total{{{NODE}}}{COUNTS})", "node, group, event")}),
        Panel("Derived values", "Every formula of the config and its presets, as a mean over nodes.", "short",
              {"{{group}} {{metric}}": f"avg by (group, metric) (pmuscope_derived{{{WHOLE}}})"}),
    ]  # fmt: skip


def workloads() -> list[Panel]:
    links = [TO_FUNCTIONS, TO_WAITS, to_dashboard("What has grown in it", "changes", "cgroup")]
    return [
        Panel("CPU", "In cores, for the ten busiest.", "short", {NAME: ranked(cores(CHOSEN))}, links=links),
        Panel("Page faults", "A second.", "ops", {NAME: ranked(events("cgroup", "page-faults", CHOSEN))}, links=links),
        Panel("Context switches", "A second.", "ops",
              {NAME: ranked(events("cgroup", "context-switches", CHOSEN))}, links=links),
        Panel("Instructions per cycle", "The ten lowest." + NEEDS_PMU, "short",
              {NAME: f"bottomk(10, {ipc('cgroup', CHOSEN, OWNER)})"}, links=links),
        Panel("Derived values", "Every formula of the config and its presets, over the last minute.", "short",
              {"": f"max by (node, {OWNER}, group, metric) (pmuscope_derived{{{CHOSEN}}})"}, "table", 24),
    ]  # fmt: skip


def largest_shares(by: str) -> str:
    shares = f'pmuscope_hot_function_share_ratio{{{CHOSEN}, by="{by}", function!="[other]"}}'
    return f"topk(20, max by (node, instance, session, {OWNER}, {FUNCTION}) ({shares}))"


def functions() -> list[Panel]:
    flames = [to_status_page("session", "cgroup", "function", "module")]
    in_range = function_seconds(CHOSEN, "[$__range]", "increase")
    places = f"node, instance, session, cgroup, {FUNCTION}"
    name = "{{function}} ({{module}})"
    calls = quantile(0.99, "pmuscope_function_latency_seconds", CHOSEN, "function")
    return [
        Panel("Top functions over the time range", "CPU time over all that is chosen. Pick `Today` for today's.", "s",
              {"": top(in_range, FUNCTION)}, "table"),
        Panel("CPU by function",
              "In cores. `[other]` lies outside each cgroup's top, and `[unsampled]` is time that no run saw.", "short",
              {name: top(function_seconds(CHOSEN), FUNCTION)}),
        Panel("Where they run", "In cores. A row leads to its flame graph.", "short",
              {"": top(function_seconds(CHOSEN), places, 20)}, "table", links=flames),
        Panel("Largest shares in the last run", "Of each cgroup's own samples.", "percentunit",
              {"": largest_shares("event")}, "table", links=flames),
        Panel("Whole nodes", "The top functions of everything on the chosen nodes, in cores.", "short",
              {name: top(function_seconds(WHOLE), FUNCTION)}, width=8),
        Panel("Mispredicted branches", "Each function's share of its cgroup's. Needs a `branch` session.", "percentunit",
              {"": largest_shares("mispredicts")}, "table", 8, flames),
        Panel("Latency of timed functions, p99", "Needs a `function` session.", "s", {"{{function}}": calls}, width=8),
    ]  # fmt: skip


def waits() -> list[Panel]:
    def seconds(family: str, selector: str = CHOSEN) -> str:
        return per_active_second(f"rate(pmuscope_{family}_seconds_total{{{selector}}}{RUNS})")

    waiting = per_active_second(total("sum", RUNQUEUE, CHOSEN))
    neighbours = f"{one_session(seconds('runqueue_caused', ANY_CGROUP))} and on (node) ({waiting} > 0)"
    syscalls = "pmuscope_syscall_latency_seconds"
    in_calls = per_active_second(total("sum", syscalls, CHOSEN))
    return [
        Panel("Victims: tasks waiting for a CPU", "The mean number of its tasks that could run but had no CPU.", "short",
              {NAME: ranked(one_session(waiting))}, links=[TO_FUNCTIONS]),
        Panel("Noisy neighbours", "Who keeps other cgroups' tasks waiting, on the nodes where the chosen ones wait.",
              "short", {"{{node}}: " + NAME: ranked(neighbours, f"node, {OWNER}")}, links=[TO_FUNCTIONS]),
        Panel("Held back by its own limit", "Throttled seconds a second. Such a pod waits without any neighbour.",
              "short", {NAME: ranked(one_session(seconds("runqueue_throttled")))}),
        Panel("Run-queue latency, p99", "From wake-up or preemption until running.", "s",
              {NAME: f"topk(10, {quantile(0.99, RUNQUEUE, CHOSEN, OWNER)})"}),
        Panel("Blocked threads, by reason", "The mean number. Needs an `offcpu` session.", "short",
              {"{{reason}}": top(once(seconds("offcpu")), "reason")}),
        Panel("Where they block", "Each function's share of its cgroup's blocked time.", "percentunit",
              {"": largest_shares("offcpu")}, "table", links=[to_status_page("session", "cgroup", "function", "module")]),
        Panel("Threads in system calls", "The mean number, in calls that ended. Needs a `syscall` session.", "short",
              {"{{syscall}}": top(once(in_calls), "syscall")}),
        Panel("System-call latency, p99", "The ten slowest.", "s",
              {"{{syscall}}": f"topk(10, {quantile(0.99, syscalls, CHOSEN, 'syscall')})"}),
    ]  # fmt: skip


def memory() -> list[Panel]:
    family, loads = "pmuscope_memory_latency_cycles", f'{CHOSEN}, op="load"'
    unit = "suffix: cycles"
    spread = f"sum by (le) (rate({family}_bucket{{{loads}}}{RUNS})) or sum(rate({family}{{{loads}}}{RUNS}))"
    count = total("count", family, loads)
    operations = f"(sum(rate(pmuscope_memory_operations_total{{{CHOSEN}}}{RUNS})) > 0)"
    troubles = {
        name.replace("_", " "): f"sum(rate(pmuscope_memory_{name}_total{{{CHOSEN}}}{RUNS})) / {operations}"
        for name in ("tlb_walks", "remote_accesses", "contended_hits")
    }
    slow = f'pmuscope_hot_function_latency_cycles{{{CHOSEN}, by="latency", function!="[other]"}}'
    dram = quantile(0.99, family, f'{loads}, level="dram"', "namespace, workload, unit")
    return [
        Panel("Memory sessions", "They need Arm SPE, AMD IBS or Intel PEBS, which few virtual machines have.", "short",
              {"{{state}}": f'count by (state) (pmuscope_source_state{{{NODE}, source="memory"}})'}, "stat", 24),
        Panel("Load latency", "Sampled loads by their latency.", unit, {"{{le}}": spread}, "heatmap"),
        Panel("Where loads are served", "The share of sampled loads with a latency.", "percentunit",
              {"{{level}}": f"sum by (level) ({count}) / scalar(sum({count}))"}),
        Panel("Load latency by level", "Compare only nodes with one mechanism.", unit,
              {f"{{{{level}}}} p{p}": quantile(p / 100, family, loads, "level") for p in (50, 99)}),
        Panel("DRAM latency, p99", "Over all the pods of each workload.", unit,
              {"{{namespace}} {{workload}}{{unit}}": f"topk(10, {dram})"},
              links=[to_dashboard("Its hot functions", "functions", "namespace", "workload")]),
        Panel("TLB walks, remote accesses and contention", "As shares of the sampled operations.", "percentunit", troubles),
        Panel("Mean latency of the functions that wait most", "In the last run.", unit,
              {"": f"topk(20, avg by (workload, unit, function, module) ({slow}))"}, "table"),
    ]  # fmt: skip


def changes() -> list[Panel]:
    earlier = f"{RUNS} offset $since"
    service = "namespace, workload, container, unit"
    release = "namespace, workload, revision"
    in_workloads = f'{CHOSEN}, workload!=""'
    pods = f"count by ({release}) (count by ({release}, pod) ({cores(in_workloads)}))"
    model = " * on (node) group_left (cpu_model) max by (node, cpu_model) (pmuscope_host_info)"
    by_release = f"sum by ({release}, {FUNCTION}) ({function_seconds(in_workloads)})"
    shares = f"{by_release} / on ({release}) group_left () (sum by ({release}) ({function_seconds(in_workloads)}) > 0)"
    return [
        Panel("Workloads that grew", "Cores now, less cores then.", "short",
              {"": grown(outermost(cores(CHOSEN, RUNS)), outermost(cores(CHOSEN, earlier)), service)}, "table",
              links=[to_dashboard("What has grown in it", "changes", "namespace", "workload", "container", "unit", in_table=True)]),
        Panel("Functions that grew", "Cores now, less cores then. One that was in `[other]` then has grown by all of it.",
              "short", {"": grown(function_seconds(CHOSEN), function_seconds(CHOSEN, earlier), f"{service}, {FUNCTION}")}, "table",
              links=[to_dashboard("Its hot functions", "functions", "namespace", "workload", "container", "unit", in_table=True)]),
        Panel("CPU of a pod, by release", "In cores, as a mean over the pods of each revision.", "short",
              {"{{workload}} {{revision}}": f"topk(20, sum by ({release}) ({outermost(cores(in_workloads))}) / {pods})"}, width=8),
        Panel("Functions by release", "Each one's share of its revision's CPU time.", "percentunit",
              {"{{workload}} {{revision}}: {{function}}": f"topk(20, {shares})"}, width=8),
        Panel("Instructions per cycle, by release", "Compare revisions on one CPU model only." + NEEDS_PMU, "short",
              {"{{workload}} {{revision}} on {{cpu_model}}": ipc("cgroup", in_workloads, f"{release}, cpu_model", model)},
              width=8),
    ]  # fmt: skip


def health() -> list[Panel]:
    own = f"and on (node, instance) pmuscope_build_info{{{NODE}}}"
    return [
        Panel("Sources", "The status page of each agent has causes and remedies.", "short",
              {"{{source}} {{state}}": f"count by (source, state) (pmuscope_source_state{{{NODE}}})"}, "stat", 24),
        Panel("CPU", "What the agent uses of one core.", "percentunit",
              {"{{node}}": top(f"rate(process_cpu_seconds_total{COUNTS}) {own}", "node")}, width=8),
        Panel("Memory", "Resident.", "bytes", {"{{node}}": top(f"process_resident_memory_bytes {own}", "node")}, width=8),
        Panel("Descriptors", "As a share of the limit.", "percentunit",
              {"{{node}}": top(f"(process_open_fds / process_max_fds) {own}", "node")}, width=8),
        Panel("Taken from workloads", "The share of the worst CPU's time, at switches and calls. `limits.overhead` bounds the sum.",
              "percentunit", {"{{source}}": f"max by (source) (pmuscope_overhead_ratio{{{NODE}}})"}),
        Panel("Resting CPUs", "There a source is on only in slices, and its counts are estimates.", "short",
              {"{{source}}": f"sum by (source) (pmuscope_resting_cpus{{{NODE}}})"}),
        Panel("Coverage", "The least share of the time that a source really saw.", "percentunit",
              {"{{group}} {{scope}}": f"min by (group, scope) (pmuscope_coverage_ratio{{{NODE}}})",
               "{{session}}": f"min by (session) (pmuscope_session_coverage_ratio{{{NODE}}})"}),
        Panel("Samples that got a name", "The least over the nodes.", "percentunit",
              {"{{session}}": f"min by (session) (pmuscope_session_named_ratio{{{NODE}}})"}),
        Panel("Stacks that reach their root", "The least over the nodes.", "percentunit",
              {"{{session}}": f"min by (session) (pmuscope_session_complete_stack_ratio{{{NODE}}})"}),
        Panel("Language runtimes", "Sampled processes, by whether their functions can be read.", "short",
              {"{{runtime}} {{version}} {{state}}": f"sum by (runtime, version, state) (pmuscope_runtime_processes{{{NODE}}})"}),
        Panel("Pushes", "A minute, by result: of metrics, and requests with profiles.", "short",
              {"metrics {{result}}": f"sum by (result) (rate(pmuscope_otlp_pushes_total{{{NODE}}}{RUNS})) * 60",
               "{{source}} {{result}}": f"sum by (source, result) (rate(pmuscope_profile_requests_total{{{NODE}}}{RUNS})) * 60"}),
        Panel("Symbols and history", "The most memory that they hold on any node.", "bytes",
              {"symbols": f"max(pmuscope_symbol_memory_bytes{{{NODE}}})", "history": f"max(pmuscope_history_memory_bytes{{{NODE}}})"}),
        Panel("Runs", "A minute, by result.", "short",
              {"{{session}} {{result}}": f"sum by (session, result) (rate(pmuscope_sessions_total{{{NODE}}}{RUNS})) * 60"}),
        Panel("Lost or shed", "A second. docs/metrics.md explains each reason.", "ops",
              {"{{source}} {{reason}}": f"sum by (source, reason) (rate(pmuscope_dropped_total{{{NODE}}}{RUNS})) or on () vector(0)"}),
    ]  # fmt: skip


def main() -> None:
    window = choice_variable("window", "Session window", "5m", "15m", "1h")
    by_node = [*label_variables(["node"]), window]
    by_cgroup = [*label_variables(CHOOSERS), window]
    with_links = [*by_cgroup, choice_variable("scheme", "Agents speak", "http", "https")]
    with_past = [*by_cgroup, choice_variable("since", "Compare with", "1h", "1d", "7d")]
    # Grafana sorts the links between dashboards by title.
    for uid, title, description, variables, panels in [
        ("fleet", "1 Fleet and nodes", "The busiest workloads, and load, IPC and bandwidth by node.", by_node, fleet()),
        ("workloads", "2 Workloads", "Pods, containers and services compared.", by_cgroup, workloads()),
        ("functions", "3 Hot functions", "Where CPU time goes, over pods and days.", with_links, functions()),
        ("waits", "4 Waits", "For a CPU, a lock, the disk, the network or a system call.", with_links, waits()),
        ("memory", "5 Memory latency", "Which code waits on memory, at which level and for how long.", by_cgroup, memory()),
        ("changes", "6 Growth and releases", "What has grown, and since which release.", with_past, changes()),
        ("health", "7 Agent health", "What the agents cost, and what they could not see.", by_node, health()),
    ]:
        text = json.dumps(dashboard(uid, title, description, variables, panels), indent=2)
        (Path(sys.argv[1]) / f"{uid}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
