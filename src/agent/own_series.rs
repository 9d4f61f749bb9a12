//! The series in which the agent describes itself and its host.

use std::time::SystemTime;

use super::control::{Collection, ControlStatus};
use super::sources::{LiveReader, SourceReader};
use crate::config::Config;
use crate::host::Host;
use crate::model::{Family, Labels, Report, Series, Source};

/// The most lines that [`process_usage`] gives.
pub const PROCESS_USAGE_LINES: usize = 4;

fn gauge(family: Family, value: f64) -> Series {
    Series::gauge(family, Labels::default(), value)
}

fn flag(family: Family, is_set: bool) -> Series {
    gauge(family, u8::from(is_set).into())
}

/// The series that cost no system call.
pub fn status(sources: &SourceReader, control: ControlStatus, started: SystemTime) -> Vec<Series> {
    let version = Labels::new(&[("version", env!("CARGO_PKG_VERSION"))]);
    let is_applied = control.refusal().is_none();
    let mut series = vec![
        Series::gauge(Family::BuildInfo, version, 1.0),
        flag(Family::ConfigReloadSuccessful, is_applied),
    ];
    if let Some(live) = sources.live() {
        series.extend(live_status(live, control, started));
    }
    series
}

fn live_status(live: &LiveReader, control: ControlStatus, started: SystemTime) -> Vec<Series> {
    let machine = &live.node.host.machine;
    let host = Labels::new(&[
        ("arch", machine.arch),
        ("cpu_model", &machine.cpu_model),
        ("virtualized", &machine.virtualized.to_string()),
    ]);
    let mut series = vec![
        Series::gauge(Family::HostInfo, host, 1.0),
        flag(Family::Paused, control.collection == Collection::Paused),
        gauge(Family::SymbolMemory, live.sessions.symbol_memory() as f64),
    ];
    series.extend(live.sessions.history.series());
    if let Ok(since_1970) = started.duration_since(SystemTime::UNIX_EPOCH) {
        series.push(gauge(Family::ProcessStart, since_1970.as_secs_f64()));
    }
    series
}

/// Why the default choice of cgroups finds no services, on a host where it cannot.
pub fn cgroups_report(sources: &SourceReader, config: &Config) -> Option<Report> {
    let hierarchy = sources
        .live()?
        .node
        .directory
        .tree
        .hierarchy
        .as_ref()
        .ok()?;
    let problem = hierarchy
        .missing_services()
        .filter(|_| config.cgroups.include.is_none())?;
    let detail = "systemd's services".into();
    Some(Report {
        source: Source::new("service", "[cgroups]".into(), false, detail, vec![problem]),
        blocks: Vec::new(),
        latest: None,
    })
}

/// What the agent's process uses, from `/proc`.
pub fn process_usage(host: &Host, started: SystemTime) -> Vec<Series> {
    let usage = host.usage();
    let mut series = vec![Series::counter(
        Family::ProcessCpuSeconds,
        Labels::default(),
        usage.cpu.as_secs_f64(),
        started,
    )];
    if let Some(bytes) = usage.resident {
        series.push(gauge(Family::ProcessResident, bytes as f64));
    }
    if let Some(count) = usage.descriptors {
        series.push(gauge(Family::ProcessOpenFds, count as f64));
    }
    if let Some(count) = usage.max_descriptors {
        series.push(gauge(Family::ProcessMaxFds, count as f64));
    }
    series
}
