"""The queries that panels are made of."""

NODE = 'node=~"$node"'
WHOLE = f'{NODE}, cgroup="/", cpu=""'
ANY_CGROUP = f'{NODE}, cgroup!="/", cpu=""'
CHOOSERS = ["node", "namespace", "workload", "pod", "container", "unit", "cgroup"]
CHOSEN = ", ".join([ANY_CGROUP, *(f'{label}=~"${label}"' for label in CHOOSERS[1:])])
# Sessions publish once a minute, so their rates need a window of several runs.
RUNS = "[$window]"
COUNTS = "[$__rate_interval]"


def outermost(query: str) -> str:
    """Leaves out each cgroup whose parent is in the result, since the parent's figures include it."""
    parents = f'label_replace(group by (node, cgroup) ({query}), "parent", "$1", "cgroup", "(.*)")'
    return f"(({query}) unless on (node, cgroup) (pmuscope_cgroup_nesting_info and on (node, parent) {parents}))"


def one_session(query: str, ranked_by: str = "") -> str:
    """Two sessions of a kind see the same time. This keeps, for each cgroup, the one that saw most."""
    best = f"topk by (node, cgroup) (1, sum by (node, cgroup, session) ({ranked_by or query}))"
    return f"(({query}) and on (node, cgroup, session) {best})"


def once(query: str, ranked_by: str = "") -> str:
    """The series of sessions, fit to be summed."""
    return one_session(outermost(query), ranked_by or query)


def per_active_second(query: str) -> str:
    active = f"(rate(pmuscope_session_active_seconds_total{{{NODE}}}{RUNS}) > 0)"
    return f"({query} / on (node, instance, session) group_left () {active})"


def events(family: str, event: str, selector: str, span: str = COUNTS) -> str:
    """The rate of an event of the default groups."""
    group = "ipc" if event in ("cycles", "instructions") else "sched"
    return f'rate(pmuscope_{family}_events_total{{group="{group}", event="{event}", {selector}}}{span})'


def cores(selector: str, span: str = COUNTS) -> str:
    return f"({events('cgroup', 'cpu-clock', selector, span)} / 1e9)"


def ipc(family: str, selector: str, by: str, join: str = "") -> str:
    instructions, cycles = (f"sum by ({by}) ({events(family, e, selector)}{join})" for e in ("instructions", "cycles"))
    return f"{instructions} / ({cycles} > 0)"


def function_seconds(selector: str, span: str = RUNS, how: str = "rate") -> str:
    family = "pmuscope_function_cpu_seconds_total"
    sampled = f'{how}({family}{{{selector}, function!="[unsampled]"}}{span})'
    return once(f"{how}({family}{{{selector}}}{span})", sampled)


def quantile(share: float, family: str, selector: str, by: str) -> str:
    """From native histograms where the store has them, and else from classic ones."""
    native = f"sum by ({by}) (rate({family}{{{selector}}}{RUNS}))"
    classic = f"sum by (le, {by}) (rate({family}_bucket{{{selector}}}{RUNS}))"
    return f"histogram_quantile({share}, {native}) or histogram_quantile({share}, {classic})"


def total(part: str, family: str, selector: str) -> str:
    """The rate of a histogram's sum or count, in either form."""
    return f"(histogram_{part}(rate({family}{{{selector}}}{RUNS})) or rate({family}_{part}{{{selector}}}{RUNS}))"


def top(query: str, by: str, count: int = 10) -> str:
    return f"topk({count}, sum by ({by}) ({query}))"


def grown(now: str, before: str, by: str) -> str:
    """By how much each has grown. What did not exist before has grown by all of it."""
    new, old = (f"sum by ({by}) ({query})" for query in (now, before))
    return f"topk(20, ({new} - {old}) or {new})"
