"""Builds dashboards/ringbolt.json with Grafana's Foundation SDK."""

import argparse
import sys
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.table import Options as TableOptions

OUTPUT = Path(__file__).parent / "dashboards" / "ringbolt.json"
SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")

# Selectors for series of a whole process, and for those of each shard.
PROCESS = 'job=~"$job", instance=~"$instance"'
SHARD = f'{PROCESS}, shard=~"$shard"'

ENDED = "ringbolt_connections_ended_total"
HANDSHAKES = "ringbolt_handshakes_total"
REQUESTS = "ringbolt_requests_total"
CERTIFICATE_LEFT = f"ringbolt_certificate_expiry_timestamp_seconds{{{PROCESS}}} - time()"
STAPLE_LEFT = f"ringbolt_ocsp_staple_expiry_timestamp_seconds{{{PROCESS}}} - time()"
CRL_LEFT = f"ringbolt_crl_expiry_timestamp_seconds{{{PROCESS}}} - time()"
HOUR, DAY = 3600, 86400

Panel = stat.Panel | table.Panel | timeseries.Panel
Steps = dashboard.ThresholdsConfig


def rate(metric: str, where: str = "", *, by: str = "", scope: str = SHARD) -> str:
    selector = f"{scope}, {where}" if where else scope
    return f"sum{f' by ({by}) ' if by else ''}(rate({metric}{{{selector}}}[$__rate_interval]))"


def quantile(share: float, histogram: str, *, by: str = "", scope: str = SHARD) -> str:
    buckets = rate(f"{histogram}_bucket", by=f"le, {by}" if by else "le", scope=scope)
    return f"histogram_quantile({share}, {buckets})"


def percentiles(histogram: str, *, scope: str = SHARD) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, histogram, scope=scope) for percent in (50, 90, 99)}


def fraction(part: str, whole: str) -> str:
    """Zero while the part has no series yet, and nothing while the whole is zero."""
    return f"({part} or vector(0)) / ({whole} > 0)"


def of_limit(used: str, limit: str) -> str:
    return f"sum by (instance) ({used}{{{PROCESS}}}) / max by (instance) ({limit}{{{PROCESS}}})"


def steps(base: str, *above: tuple[float, str]) -> Steps:
    thresholds = [model.Threshold(None, base), *(model.Threshold(value, color) for value, color in above)]
    return Steps().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def high_is_bad(warning: float, critical: float) -> Steps:
    return steps("green", (warning, "orange"), (critical, "red"))


def low_is_bad(warning: float, critical: float) -> Steps:
    return steps("red", (critical, "orange"), (warning, "green"))


def query(expr: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(ascii_uppercase[index]).expr(expr)


def number(
    title: str,
    description: str,
    unit: str,
    expr: str,
    colors: Steps | None = None,
    *,
    width: int = 4,
    words: tuple[str, str] | None = None,
) -> stat.Panel:
    """The value now. `words` stand for 0 and 1."""
    panel = (
        stat.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(4)
        .unit(unit)
        .no_value("none")
        .with_target(query(expr).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .thresholds(colors or steps("text"))
    )
    # An absent value would take the lowest threshold's color, which is red where low is bad.
    absent = model.ValueMappingResult(text="none", color="text")
    special = model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NULL_AND_NAN, absent)
    mappings: list[model.ValueMapping] = [model.SpecialValueMap(special)]
    if words:
        mappings.append(model.ValueMap({str(n): model.ValueMappingResult(text=word) for n, word in enumerate(words)}))
    return panel.mappings(mappings)


def graph(
    title: str, description: str, unit: str, lines: dict[str, str], *, width: int = 8, stacked: bool = False
) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(8)
        .unit(unit)
        .min(0)
        .fill_opacity(40 if stacked else 0)
        .stacking(common.StackingConfig().mode(style.StackingMode.NORMAL if stacked else style.StackingMode.NONE))
        .legend(legend.placement(style.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING))
    )
    for index, (name, expr) in enumerate(lines.items()):
        panel.with_target(query(expr, index).range().legend_format(name))
    return panel.axis_soft_max(1) if unit == "percentunit" else panel


def split(
    title: str, description: str, unit: str, metric: str, label: str, *, width: int = 8, scope: str = SHARD
) -> timeseries.Panel:
    """A counter's rate, stacked by one label."""
    lines = {f"{{{{{label}}}}}": rate(metric, by=label, scope=scope)}
    return graph(title, description, unit, lines, width=width, stacked=True)


def listing(
    title: str, description: str, unit: str, expr: str, value: str, *, empty: str, highest_first: bool = False
) -> table.Panel:
    """A row for each series now, sorted by the column that `value` names."""
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    return (
        table.Panel()
        .title(title)
        .description(description)
        .span(12)
        .height(8)
        .no_value(empty)
        .with_target(query(expr).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig("organize", options=columns))
        .override_by_field_type("number", [model.DynamicConfigValue("unit", unit)])
        .sort_by([common.TableSortByFieldState().display_name(value).desc(highest_first)])
    )


def fault_share(fault: str) -> str:
    return fraction(rate(ENDED, f'fault="{fault}"'), rate(ENDED, 'reason!="probe"'))


def overview() -> list[Panel]:
    by_fault = graph(
        "Failed connections, by fault",
        "Whose fault it is, over time. The table beside this gives the reasons.",
        "cps",
        {"{{fault}}": rate(ENDED, 'fault!="none"', by="fault")},
        width=12,
    )
    for fault, color in {"ringbolt": "red", "backend": "orange", "client": "blue"}.items():
        by_fault.override_by_name(fault, [model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": color})])
    return [
        number(
            "Instances down",
            "Instances that Prometheus cannot scrape. Every other panel is blind to them.",
            "short",
            f"sum(1 - up{{{PROCESS}}})",
            steps("green", (1, "red")),
        ),
        number(
            "Ringbolt's fault",
            "Share of connections that end at one of Ringbolt's limits, or by a failure of its keys, files or kernel.",
            "percentunit",
            fault_share("ringbolt"),
            high_is_bad(0.001, 0.01),
        ),
        number(
            "Backends' fault",
            "Share of connections that no backend took, or that a backend broke. See the Backends row.",
            "percentunit",
            fault_share("backend"),
            high_is_bad(0.005, 0.05),
        ),
        number(
            "Clients' fault",
            "Share of connections that the client broke or gave up. Some is normal. After a change of certificates "
            "or settings, a jump is probably that change.",
            "percentunit",
            fault_share("client"),
            high_is_bad(0.1, 0.25),
        ),
        number(
            "Backends down",
            "Backends that at least one instance finds down.",
            "short",
            f"sum(1 - min by (backend) (ringbolt_backend_up{{{PROCESS}}}))",
            steps("green", (1, "red")),
        ),
        number(
            "Next certificate expiry",
            "Time until the first certificate expires. Below zero, one has.",
            "s",
            f"min({CERTIFICATE_LEFT})",
            low_is_bad(14 * DAY, 2 * DAY),
        ),
        by_fault,
        listing(
            "What is wrong now",
            "Failing connections by fault, stage and reason. docs/metrics.md says what to do about each reason.",
            "cps",
            rate(ENDED, 'fault!="none"', by="fault, stage, reason") + " > 0",
            "rate",
            empty="No connection is failing",
            highest_first=True,
        ),
        graph(
            "Failed connections, by instance",
            "If one instance stands out, suspect its host or its settings. If all rise together, suspect what they "
            "share.",
            "cps",
            {"{{instance}}: {{fault}}": rate(ENDED, 'fault!="none"', by="instance, fault") + " > 0"},
            width=12,
        ),
        listing(
            "Alerts",
            "Alerts from alerts.yml that are firing or pending. Always empty if this Prometheus lacks those rules.",
            "short",
            f'count by (alertname, alertstate, severity, instance) (ALERTS{{{PROCESS}, alertname=~"Ringbolt.+"}})',
            "count",
            empty="No alerts",
            highest_first=True,
        ),
        graph(
            "New connections",
            "Connections accepted, those of them that were bare TCP probes, and pauses in accepting.",
            "cps",
            {
                "accepted": rate("ringbolt_connections_accepted_total"),
                "probes": rate("ringbolt_probes_total"),
                "accept errors": rate("ringbolt_accept_errors_total"),
            },
            width=6,
        ),
        graph(
            "Throughput",
            "Plaintext from (in) and to (out) clients, kernel TLS included.",
            "Bps",
            {"{{direction}}": rate("ringbolt_bytes_total", by="direction")},
            width=6,
        ),
        graph(
            "Use of limits",
            "The fullest instance's share of each limit, over all its shards. At 100%, clients are turned away.",
            "percentunit",
            {
                "connections": f"max({of_limit('ringbolt_connections_open', 'ringbolt_connections_limit')})",
                "handshakes": f"max({of_limit('ringbolt_handshakes_in_progress', 'ringbolt_handshakes_limit')})",
                "descriptors": f"max({of_limit('process_open_fds', 'process_max_fds')})",
            },
            width=6,
        ),
        split(
            "Connections shed",
            "Connections turned away, by the limit that was reached.",
            "cps",
            "ringbolt_connections_shed_total",
            "reason",
            width=6,
        ),
    ]


def handshakes() -> list[Panel]:
    signing = quantile(0.99, "ringbolt_signing_duration_seconds", by="key, held_in", scope=PROCESS)
    return [
        split("Handshakes", "Completed handshakes. Only full ones need a signature.", "ops", HANDSHAKES, "kind"),
        graph(
            "Handshake failures",
            "Failed handshakes, without probes and shed connections. Empty while none fail.",
            "ops",
            {"{{reason}}": rate("ringbolt_handshake_failures_total", by="reason") + " > 0"},
            stacked=True,
        ),
        graph(
            "Handshake time",
            "From accepting to the end of the handshake, the client's round trips included.",
            "s",
            percentiles("ringbolt_handshake_duration_seconds"),
        ),
        split("Versions", "Completed handshakes by TLS version.", "ops", HANDSHAKES, "version", width=6),
        split("Ciphers", "Completed handshakes by cipher suite.", "ops", HANDSHAKES, "cipher", width=6),
        split("Groups", "Handshakes by key exchange. Resumed TLS 1.2 has none.", "ops", HANDSHAKES, "group", width=6),
        graph(
            "Signing time, p99",
            "One signature, by kind of key and where it is held, without the wait for its turn.",
            "s",
            {"{{key}} ({{held_in}})": signing},
            width=6,
        ),
        graph(
            "Resumed share",
            "Share of handshakes that resume a session. When it falls, CPU use rises.",
            "percentunit",
            {"resumed": fraction(rate(HANDSHAKES, 'kind="resumed"'), rate(HANDSHAKES))},
        ),
        graph(
            "Tickets",
            "Tickets issued, and what became of those offered. Many with unknown_key mean a restart, or nodes that "
            "do not share a ticket key file.",
            "ops",
            {"{{result}}": rate("ringbolt_tickets_total", by="result")},
        ),
        graph(
            "Ticket key age",
            "Age of the key that seals new tickets. It should fall to zero every sessions.rotate.",
            "s",
            {"{{instance}}": f"ringbolt_ticket_key_age_seconds{{{PROCESS}}}"},
        ),
        graph(
            "Session cache lookups",
            "Session ids that clients offered. Misses together with evictions mean that sessions.cache_size is too "
            "small.",
            "ops",
            {
                "{{result}}": rate("ringbolt_session_cache_lookups_total", by="result"),
                "evicted": rate("ringbolt_session_cache_evictions_total"),
            },
            width=12,
        ),
        graph(
            "Session cache size",
            "Sessions in each shard's cache, which holds up to sessions.cache_size.",
            "short",
            {"{{instance}} shard {{shard}}": f"ringbolt_session_cache_entries{{{SHARD}}}"},
            width=12,
        ),
    ]


def kernel_tls() -> list[Panel]:
    return [
        number(
            "Kernel TLS",
            "Whether it is switched on and the kernel has it, on every instance. `ringbolt doctor` says why not.",
            "none",
            f"min(ringbolt_ktls_available{{{PROCESS}}})",
            steps("text", (1, "green")),
            width=12,
            words=("off or unavailable", "available"),
        ),
        number(
            "Zero-copy share",
            "Share of plaintext that moves by splice or sendfile. With ktls = auto, short connections never do.",
            "percentunit",
            fraction(rate("ringbolt_bytes_total", 'path!="user_space"'), rate("ringbolt_bytes_total")),
            width=12,
        ),
        split("Bytes by path", "Plaintext in both directions, by how it moved.", "Bps", "ringbolt_bytes_total", "path"),
        graph(
            "Offloads and fallbacks",
            "Connections handed to the kernel, and why others that were due stayed in user space. Those still work, "
            "and cost more CPU.",
            "cps",
            {
                "offloaded": rate("ringbolt_ktls_offloads_total"),
                "{{reason}}": rate("ringbolt_ktls_fallbacks_total", by="reason"),
            },
            stacked=True,
        ),
        split("Rekeys", "Traffic keys changed in the kernel.", "ops", "ringbolt_ktls_rekeys_total", "direction"),
    ]


def backends() -> list[Panel]:
    connects = "ringbolt_backend_connects_total"
    return [
        graph(
            "Backend health",
            "Share of instances that find each backend up. At zero, suspect the backend; in between, the network.",
            "percentunit",
            {"{{backend}}": f"avg by (backend) (ringbolt_backend_up{{{PROCESS}}})"},
        ),
        graph(
            "Backend connects",
            "Attempts to connect. After a failure the next backend is tried, so the client may not notice.",
            "ops",
            {"{{backend}} {{result}}": rate(connects, by="backend, result", scope=PROCESS)},
        ),
        graph(
            "Connections lost to backends",
            "Failures that clients did notice. Empty while there have been none.",
            "cps",
            {"{{reason}}": rate(ENDED, 'fault="backend"', by="reason")},
            stacked=True,
        ),
        graph(
            "Backend load",
            "Connections open to each backend. They pile up on a slow one.",
            "short",
            {"{{backend}}": f"sum by (backend) (ringbolt_backend_connections_open{{{PROCESS}}})"},
        ),
        graph(
            "Connect time",
            "Time to reach a backend, retries included. A second or more suggests lost packets or a full listen queue.",
            "s",
            percentiles("ringbolt_backend_connect_duration_seconds"),
        ),
        split(
            "Replies for files",
            "HTTP replies from a root. The Requests and listeners row has those from backends too.",
            "reqps",
            "ringbolt_http_responses_total",
            "status",
        ),
    ]


def certificates() -> list[Panel]:
    return [
        number(
            "Certificates",
            "Certificates in use, on the instance that has the fewest.",
            "short",
            f"min(ringbolt_certificates{{{PROCESS}}})",
        ),
        number(
            "Bad files",
            "Certificate, CA and key files that cannot be used, on the instance that has the most. `ringbolt check` "
            "names them.",
            "short",
            f"max(ringbolt_certificate_files_skipped{{{PROCESS}}})",
            steps("green", (1, "red")),
        ),
        number(
            "Next staple expiry",
            "Time until the first OCSP staple expires. An expired staple is not sent.",
            "s",
            f"min({STAPLE_LEFT})",
            low_is_bad(6 * HOUR, HOUR),
        ),
        number(
            "Last reload",
            "Whether any instance refused its last reload. It then serves with its previous settings.",
            "none",
            f"min(ringbolt_last_reload_successful{{{PROCESS}}})",
            steps("red", (1, "green")),
            words=("refused", "ok"),
        ),
        number(
            "Since last reload",
            "Time since the latest reload or start of any instance. Did the trouble begin then?",
            "s",
            f"time() - max(ringbolt_last_reload_timestamp_seconds{{{PROCESS}}})",
        ),
        number(
            "Failed upgrades",
            "Upgrades whose new process did not come up, since the running processes began.",
            "short",
            f"sum(ringbolt_upgrade_failures_total{{{PROCESS}}})",
            steps("green", (1, "orange")),
        ),
        listing(
            "Certificate expiry",
            "The 50 certificates of each instance that expire soonest, with the least time left on any instance.",
            "s",
            f"min by (name, key, file) ({CERTIFICATE_LEFT})",
            "time left",
            empty="No certificates",
        ),
        listing(
            "Staple expiry",
            "The 50 OCSP staples of each instance that expire soonest, with the least time left on any instance.",
            "s",
            f"min by (name, key, file) ({STAPLE_LEFT})",
            "time left",
            empty="No staples",
        ),
        listing(
            "CRL expiry",
            "The 50 revocation lists of each instance that expire soonest. An expired one shuts its CA's peers out.",
            "s",
            f"min by (issuer, file) ({CRL_LEFT})",
            "time left",
            empty="No revocation lists",
        ),
        listing(
            "ACME failures",
            "Attempts in a row that have failed to get each name's certificate. The log says why.",
            "short",
            f"max by (name) (ringbolt_acme_failures{{{PROCESS}}})",
            "failures",
            empty="No ACME names",
            highest_first=True,
        ),
        graph(
            "ACME attempts",
            "Attempts to get or renew a certificate.",
            "ops",
            {"{{result}}": rate("ringbolt_acme_attempts_total", by="result", scope=PROCESS)},
            width=24,
        ),
    ]


def shards() -> list[Panel]:
    each = "{{instance}} shard {{shard}}"
    return [
        graph(
            "Shard busy time",
            "Each shard's use of its core. Near 100%, its connections wait, however idle the other shards are.",
            "percentunit",
            {each: rate("ringbolt_shard_busy_seconds_total", by="instance, shard")},
        ),
        graph(
            "Open connections",
            "Client connections on each shard.",
            "short",
            {each: f"ringbolt_connections_open{{{SHARD}}}"},
            stacked=True,
        ),
        graph(
            "Handshakes by shard",
            "Completed handshakes on each shard. They should be about even.",
            "ops",
            {each: rate(HANDSHAKES, by="instance, shard")},
        ),
        graph(
            "Process CPU",
            "100% is one core. What the shards do not account for is slow signatures, reloads and logs.",
            "percentunit",
            {"{{instance}}": rate("process_cpu_seconds_total", by="instance", scope=PROCESS)},
        ),
        graph(
            "Memory",
            "Resident memory, without the kernel's socket buffers.",
            "bytes",
            {"{{instance}}": f"process_resident_memory_bytes{{{PROCESS}}}"},
        ),
        graph(
            "Log lines dropped",
            "Lines lost to a full disk or a slow reader. While this is above zero, the logs have gaps.",
            "cps",
            {"{{log}}": rate("ringbolt_log_lines_dropped_total", by="log", scope=PROCESS)},
        ),
        listing(
            "Versions and uptime",
            "Each instance's version, and the time since its process began.",
            "s",
            f"(time() - process_start_time_seconds{{{PROCESS}}}) * on (job, instance) group_left (version) "
            f"ringbolt_build_info{{{PROCESS}}}",
            "uptime",
            empty="No instances",
        ).span(16),
        graph(
            "Upgrades",
            "Old processes that still run after an upgrade, and the connections that they are finishing. Both should "
            "fall to zero. Moved connections are those that the serving processes have taken over from old ones.",
            "short",
            {
                "old processes": f"sum(ringbolt_old_processes{{{PROCESS}}})",
                "draining connections": f"sum(ringbolt_connections_draining{{{PROCESS}}})",
                # A new process may take its connections over before its first scrape, and a rate would miss them.
                "moved connections": f"sum(ringbolt_connections_moved_total{{{PROCESS}}})",
            },
        ),
    ]


def requests() -> list[Panel]:
    duration = "ringbolt_request_duration_seconds"
    return [
        split(
            "Requests by route", "Requests in the HTTP mode, and for files.", "reqps", REQUESTS, "route", scope=PROCESS
        ),
        split(
            "Requests by status",
            "The status of each reply. A request that ended before its reply began has none.",
            "reqps",
            REQUESTS,
            "status",
            scope=PROCESS,
        ),
        graph(
            "Failed requests",
            "Requests that failed or were cut off. An application's own 500 is not here. Empty while none fail.",
            "reqps",
            {"{{route}}: {{reason}}": rate("ringbolt_request_failures_total", by="route, reason", scope=PROCESS)},
            stacked=True,
        ),
        graph(
            "Refusals",
            "Requests and connections that a guard has turned away, by reason.",
            "reqps",
            {"{{reason}}": rate("ringbolt_refusals_total", by="reason")},
            stacked=True,
        ),
        graph(
            "HTTP/3",
            "QUIC's handshakes and datagrams. Retries mean a flood, and unsent datagrams a send buffer that is too small.",
            "ops",
            {"{{event}}": rate("ringbolt_quic_events_total", by="event")},
        ),
        graph(
            "Request time",
            "From the head of a request to the end of its reply. Downloads and event streams raise it.",
            "s",
            percentiles(duration, scope=PROCESS),
        ),
        graph(
            "Request time by route, p99",
            "The slowest requests of each route. The histogram ends at 10 seconds.",
            "s",
            {"{{route}}": quantile(0.99, duration, by="route", scope=PROCESS)},
        ),
        split(
            "New connections by listener",
            "Connections accepted on each address.",
            "cps",
            "ringbolt_listener_connections_total",
            "listener",
        ),
        graph(
            "Open connections by listener",
            "Client connections that are open on each address.",
            "short",
            {"{{listener}}": f"sum by (listener) (ringbolt_listener_connections_open{{{SHARD}}})"},
            stacked=True,
        ),
        graph(
            "Throughput by listener",
            "Plaintext from (in) and to (out) the clients of each address.",
            "Bps",
            {"{{listener}} {{direction}}": rate("ringbolt_listener_bytes_total", by="listener, direction")},
        ),
    ]


def variable(name: str, series: str) -> dashboard.QueryVariable:
    values = f"label_values({series}, {name})"
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(values)
        .definition(values)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
        .multi(True)
        .include_all(True)
        .current(model.VariableOption(text="All", value="$__all"))
    )


def marks(name: str, color: str, expr: str) -> dashboard.AnnotationQuery:
    """A line across every graph whenever `expr` has a value."""
    annotation = dashboard.AnnotationQuery().name(name).datasource(SOURCE).enable(True).icon_color(color)
    return annotation.expr(expr).title_format(name).text_format("{{instance}}")


def build() -> model.Dashboard:
    board = (
        dashboard.Dashboard("Ringbolt")
        .uid("ringbolt")
        .description("What is wrong, and whose fault is it?")
        .tags(["ringbolt", "tls"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # "All" jobs must stay a list of Ringbolt's own, since other programs also have `up` and `process_*`.
        .with_variable(variable("job", "ringbolt_build_info"))
        # From `up`, so that an instance that is down stays on the list.
        .with_variable(variable("instance", 'up{job=~"$job"}').all_value(".+"))
        .with_variable(variable("shard", f"ringbolt_connections_open{{{PROCESS}}}").all_value(".+"))
        .annotation(marks("Reload", "purple", f"increase(ringbolt_reloads_total{{{PROCESS}}}[$__rate_interval]) > 0"))
    )
    rows = {
        "Overview": overview(),
        "Handshakes and sessions": handshakes(),
        "Kernel TLS": kernel_tls(),
        "Backends": backends(),
        "Certificates": certificates(),
        "Shards": shards(),
        "Requests and listeners": requests(),
    }
    # Links to a panel use its id, so a new panel should not renumber the other rows.
    for place, (title, panels) in enumerate(rows.items(), 1):
        board.with_row(dashboard.Row(title).id(place * 100))
        for index, panel in enumerate(panels, 1):
            board.with_panel(panel.id(place * 100 + index).datasource(SOURCE))
    built = board.build()
    # The SDK gives every table a `footer` option, which Grafana 12.2 has dropped from its schema.
    for placed in built.panels or []:
        if isinstance(placed, model.Panel) and isinstance(placed.options, TableOptions):
            placed.options.footer = None
    return built


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the file differs")
    check = parser.parse_args().check
    text = JSONEncoder(sort_keys=True, indent=2).encode(build()) + "\n"
    if not check:
        OUTPUT.write_text(text, encoding="utf-8")
    elif not OUTPUT.exists() or OUTPUT.read_text(encoding="utf-8") != text:
        print(f"{OUTPUT} is out of date: run {sys.argv[0]}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
