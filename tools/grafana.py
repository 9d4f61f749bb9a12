"""Panels and dashboards as Grafana's JSON."""

from dataclasses import dataclass, field

Json = dict[str, object]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}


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


def to_dashboard(title: str, uid: str, *labels: str, in_table: bool = False) -> Json:
    """A link from a line or a row, which chooses its labels there."""
    place = "__data.fields" if in_table else "__field.labels"
    chosen = "".join(f"&var-{label}=${{{place}.{label}:percentencode}}" for label in labels)
    return {"title": title, "url": f"/d/pmuscope-{uid}?${{__url_time_range}}&${{datasource:queryparam}}{chosen}"}


def to_status_page(*labels: str) -> Json:
    """A link from a row to its own agent. `instance` is the address that Prometheus has for it."""
    view = "&".join(f"{label}=${{__data.fields.{label}:percentencode}}" for label in labels)
    url = f"${{scheme}}://${{__data.fields.instance:raw}}/#{view}"
    return {"title": "Its flame graph on this node", "url": url, "targetBlank": True}


def label_variables(names: list[str]) -> list[Json]:
    """Each offers the values that those before it leave."""
    found: list[Json] = []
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
    return found


def choice_variable(name: str, label: str, *choices: str) -> Json:
    current = {"text": choices[0], "value": choices[0]}
    return {"name": name, "label": label, "type": "custom", "query": ",".join(choices), "current": current}


def dashboard(uid: str, title: str, description: str, variables: list[Json], panels: list[Panel]) -> Json:
    rendered, x, y = [], 0, 0
    for number, panel in enumerate(panels, 1):
        rendered.append(panel.render(number, x, y))
        x, y = (x + panel.width) % 24, y + panel.height() * ((x + panel.width) // 24)
    source: Json = {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"}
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
        "templating": {"list": [source, *variables]},
        "panels": rendered,
    }
