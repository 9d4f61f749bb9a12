#!/usr/bin/env python3
"""Writes the Grafana dashboards into a folder: tools/dashboards.py dashboards"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

Json = dict[str, object]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
NODE = 'node=~"$node"'
WHOLE = f'{NODE}, cgroup="/", cpu=""'
CHOSEN = f'{NODE}, cgroup_kind=~"container|unit|other", namespace=~"$namespace", workload=~"$workload", pod=~"$pod"'
OWNER = "namespace, pod, container, unit"
NAME = "{{namespace}} {{pod}} {{container}}{{unit}}"
# Sessions publish once a minute, so their rates need a window of several runs.
RUNS = "[$window]"
COUNTS = "[$__rate_interval]"
ACTIVE = f"on (node, instance, session) group_left () (rate(pmuscope_session_active_seconds_total{RUNS}) > 0)"
NEEDS_PMU = " Needs a hardware PMU."


@dataclass
class Panel:
    title: str
    description: str
    unit: str
    # Legends and their queries.
    queries: dict[str, str]
    kind: str = "timeseries"
    width: int = 12
    links: list[Json] = field(default_factory=list)

    def target(self, index: int, legend: str, query: str) -> Json:
        instant = self.kind in ("table", "stat")
        target: Json = {"refId": "ABCDEF"[index], "datasource": SOURCE, "expr": query, "legendFormat": legend}
        form = self.kind if self.kind in ("table", "heatmap") else "time_series"
        return target | {"format": form, "instant": instant, "range": not instant}

    def render(self, number: int, x: int, y: int) -> Json:
        panel: Json = {
            "id": number,
            "type": self.kind,
            "title": self.title,
            "description": self.description,
            "datasource": SOURCE,
            "gridPos": {"x": x, "y": y, "w": self.width, "h": self.height()},
            "fieldConfig": {"defaults": {"unit": self.unit, "links": self.links}, "overrides": []},
            "targets": [self.target(index, *query) for index, query in enumerate(self.queries.items())],
        }
        if self.kind == "table":
            panel["transformations"] = [{"id": "organize", "options": {"excludeByName": {"Time": True}}}]
            panel["options"] = {"sortBy": [{"displayName": "Value", "desc": True}]}
        if self.kind == "heatmap":
            panel["fieldConfig"] = {"defaults": {}, "overrides": []}
            panel["options"] = {"calculate": False, "yAxis": {"unit": self.unit}, "color": {"scheme": "Oranges"}}
        return panel

    def height(self) -> int:
        return 4 if self.kind == "stat" else 9


def to_dashboard(title: str, uid: str, *labels: str) -> list[Json]:
    chosen = "".join(f"&var-{label}=${{__field.labels.{label}}}" for label in labels)
    return [{"title": title, "url": f"/d/pmuscope-{uid}?${{__url_time_range}}&${{datasource:queryparam}}{chosen}"}]


def events(family: str, event: str, selector: str) -> str:
    """The rate of an event of the default groups."""
    group = "ipc" if event in ("cycles", "instructions") else "sched"
    return f'rate(pmuscope_{family}_events_total{{group="{group}", event="{event}", {selector}}}{COUNTS})'


def ipc(family: str, selector: str, by: str, join: str = "") -> str:
    instructions, cycles = (f"sum by ({by}) ({events(family, e, selector)}{join})" for e in ("instructions", "cycles"))
    return f"{instructions} / ({cycles} > 0)"


def quantile(share: float, family: str, selector: str, by: str) -> str:
    """From native histograms where the store has them, and else from classic ones."""
    native = f"sum by ({by}) (rate({family}{{{selector}}}{RUNS}))"
    classic = f"sum by (le, {by}) (rate({family}_bucket{{{selector}}}{RUNS}))"
    return f"histogram_quantile({share}, {native}) or histogram_quantile({share}, {classic})"


def total(part: str, family: str, selector: str) -> str:
    """The rate of a histogram's sum or count, in either form."""
    return f"(histogram_{part}(rate({family}{{{selector}}}{RUNS})) or rate({family}_{part}{{{selector}}}{RUNS}))"


def top(query: str, by: str = OWNER) -> str:
    return f"topk(10, sum by ({by}) ({query}))"


def fleet() -> list[Panel]:
    per_node = to_dashboard("Workloads on this node", "workloads", "node")
    bandwidth = f'pmuscope_derived{{group="memory-bandwidth", {NODE}}}'
    waiting = f"{total('sum', 'pmuscope_runqueue_latency_seconds', WHOLE)} / {ACTIVE}"
    return [
        Panel("Nodes", "Agents by CPU model.", "short",
              {"{{cpu_model}}": f"count by (cpu_model) (pmuscope_host_info{{{NODE}}})"}, "stat", 24),
        Panel("CPU used by containers and services", "In cores.", "short",
              {"{{node}}": top(events("cgroup", "cpu-clock", f'{NODE}, cgroup!="/"'), "node") + " / 1e9"},
              links=per_node),
        Panel("Tasks waiting for a CPU", "The mean number of tasks that could run but had no CPU.", "short",
              {"{{node}}": top(waiting, "node")}, links=per_node),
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
    ]  # fmt: skip


def workloads() -> list[Panel]:
    functions = to_dashboard("Hot functions of this pod", "functions", "namespace", "pod")
    latency = "pmuscope_runqueue_latency_seconds"
    model = " * on (node) group_left (cpu_model) max by (node, cpu_model) (pmuscope_host_info)"
    caused = f'rate(pmuscope_runqueue_caused_seconds_total{{{NODE}, cgroup!="/"}}{RUNS}) / {ACTIVE}'
    neighbours = f"({caused}) and on (node) ({total('sum', latency, CHOSEN)} > 0)"
    throttled = f"rate(pmuscope_runqueue_throttled_seconds_total{{{CHOSEN}}}{RUNS}) / {ACTIVE}"
    release = "namespace, workload, revision, cpu_model"
    return [
        Panel("CPU", "In cores, for the ten busiest.", "short",
              {NAME: top(events("cgroup", "cpu-clock", CHOSEN)) + " / 1e9"}, links=functions),
        Panel("Page faults", "A second.", "ops", {NAME: top(events("cgroup", "page-faults", CHOSEN))}, links=functions),
        Panel("Victims: tasks waiting for a CPU", "The mean number of its tasks that could run but had no CPU.", "short",
              {NAME: top(f"{total('sum', latency, CHOSEN)} / {ACTIVE}")}, width=8),
        Panel("Noisy neighbours", "Who keeps other cgroups' tasks waiting, on the nodes where the chosen pods wait.",
              "short", {"{{node}}: " + NAME: top(neighbours, f"node, {OWNER}")}, width=8, links=functions),
        Panel("Held back by its own limit", "Throttled seconds a second. Such a pod waits without any neighbour.",
              "short", {NAME: top(throttled)}, width=8),
        Panel("Run-queue latency, p99", "From wake-up or preemption until running.", "s",
              {NAME: f"topk(10, {quantile(0.99, latency, CHOSEN, OWNER)})"}, width=8),
        Panel("Instructions per cycle, by pod", "The ten lowest." + NEEDS_PMU, "short",
              {NAME: f"bottomk(10, {ipc('cgroup', CHOSEN, OWNER)})"}, width=8, links=functions),
        Panel("Instructions per cycle, by release", "Compare revisions on one CPU model only." + NEEDS_PMU, "short",
              {"{{workload}} {{revision}} on {{cpu_model}}": ipc("cgroup", CHOSEN + ', workload!=""', release, model)},
              width=8),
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
              links=to_dashboard("Hot functions of this workload", "functions", "namespace", "workload")),
        Panel("TLB walks, remote accesses and contention", "As shares of the sampled operations.", "percentunit", troubles),
        Panel("Mean latency of the functions that wait most", "In the last run.", unit,
              {"": f"topk(20, avg by (workload, unit, function, module) ({slow}))"}, "table"),
    ]  # fmt: skip


def functions() -> list[Panel]:
    seconds, by = f"pmuscope_function_cpu_seconds_total{{{CHOSEN}}}", "function, module"
    page = "${status_page:raw}/#function=${__data.fields.function:percentencode}"
    lines: list[Json] = [{"title": "Lines and instructions on the status page", "url": page, "targetBlank": True}]
    shares = f'pmuscope_hot_function_share_ratio{{{CHOSEN}, by="event", function!="[other]"}}'
    return [
        Panel("Top functions over the time range", "CPU time over all chosen pods. Pick `Today` for today's.", "s",
              {"": top(f"increase({seconds}[$__range])", by)}, "table", links=lines),
        Panel("CPU by function",
              "In cores. `[other]` lies outside each cgroup's top, and `[unsampled]` is time that no run saw.", "short",
              {"{{function}} ({{module}})": top(f"rate({seconds}{RUNS})", by)}),
        Panel("Largest shares in the last run", "Of each cgroup's own samples.", "percentunit",
              {"": f"topk(20, max by (node, {OWNER}, {by}) ({shares}))"}, "table", links=lines),
        Panel("Whole nodes", "The top functions of everything on the chosen nodes, in cores.", "short",
              {"{{function}} ({{module}})": top(f"rate(pmuscope_function_cpu_seconds_total{{{WHOLE}}}{RUNS})", by)}),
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
        Panel("Runs", "A minute, by result.", "short",
              {"{{session}} {{result}}": f"sum by (session, result) (rate(pmuscope_sessions_total{{{NODE}}}{RUNS})) * 60"}),
        Panel("Lost or shed", "A second. docs/metrics.md explains each reason.", "ops",
              {"{{source}} {{reason}}": f"sum by (source, reason) (rate(pmuscope_dropped_total{{{NODE}}}{RUNS})) or on () vector(0)"}),
    ]  # fmt: skip


def variables(names: list[str]) -> list[Json]:
    found: list[Json] = [{"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"}]
    matchers: list[str] = []
    for name in names:
        family = "pmuscope_build_info" if name == "node" else "pmuscope_cgroup_events_total"
        found.append(
            {
                "name": name,
                "label": name.capitalize(),
                "type": "query",
                "datasource": SOURCE,
                "query": f"label_values({family}{{{', '.join(matchers)}}}, {name})",
                "refresh": 2,
                "sort": 1,
                "multi": True,
                "includeAll": True,
                # It also matches series without the label, such as those of services.
                "allValue": ".*",
                "current": {"text": "All", "value": "$__all"},
            }
        )
        matchers.append(f'{name}=~"${name}"')
    window: Json = {"name": "window", "label": "Session window", "type": "custom", "query": "5m,15m,1h"}
    return [*found, window | {"current": {"text": "5m", "value": "5m"}}]


def dashboard(uid: str, title: str, description: str, panels: list[Panel]) -> Json:
    rendered, x, y = [], 0, 0
    for number, panel in enumerate(panels, 1):
        rendered.append(panel.render(number, x, y))
        x, y = (x + panel.width) % 24, y + panel.height() * ((x + panel.width) // 24)
    chosen = variables(["node"] if uid in ("fleet", "health") else ["node", "namespace", "workload", "pod"])
    if uid == "functions":
        chosen.append({"name": "status_page", "label": "Agent URL", "type": "textbox", "query": "http://127.0.0.1:10164"})
    others = {"title": "pmuscope", "type": "dashboards", "tags": ["pmuscope"], "icon": "dashboard", "tooltip": ""}
    flags = {"includeVars": True, "keepTime": True, "asDropdown": False, "targetBlank": False}
    return {
        "uid": f"pmuscope-{uid}",
        "title": f"pmuscope / {title}",
        "description": description,
        "tags": ["pmuscope"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "links": [others | flags],
        "templating": {"list": chosen},
        "panels": rendered,
    }


def main() -> None:
    for uid, title, description, panels in [
        ("fleet", "Fleet and nodes", "Load, IPC, top-down and bandwidth by node.", fleet()),
        ("workloads", "Workloads", "Pods compared, releases compared, and noisy neighbours.", workloads()),
        ("memory", "Memory latency", "Which code waits on memory, at which level and for how long.", memory()),
        ("functions", "Hot functions", "Where CPU time goes, over pods and days.", functions()),
        ("health", "Agent health", "What the agents cost, and what they could not see.", health()),
    ]:
        text = json.dumps(dashboard(uid, title, description, panels), indent=2)
        (Path(sys.argv[1]) / f"{uid}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
