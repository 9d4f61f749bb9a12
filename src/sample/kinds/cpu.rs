//! `cpu`: where an event, by default CPU time, is spent.

use perf_event_open_sys::bindings::*;

use super::{Decoder, Lane, Plan, Probe, Ranking, Setup, Sink, Style};
use crate::config::{Session, SessionKind};
use crate::decode::record::Sample;
use crate::kernel::Target;
use crate::model::{Attr, Flag, Problem};
use crate::sample::space::Spot;
use crate::sample::tally::weighing;
use crate::syntax::EventSpec;

const FREQUENCY: u64 = 99;

struct Cpu {
    stacks: bool,
    stack: Vec<Spot>,
}

impl Decoder for Cpu {
    #[inline]
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let Some(leaf) = sink.owner(sample) else {
            return;
        };
        sink.stack(sample, self.stacks, &mut self.stack);
        sink.tally.samples += 1;
        sink.tally.add(leaf, &self.stack, &weighing(sample.period));
    }
}

fn is_clock(attr: &Attr) -> bool {
    attr.pmu == PERF_TYPE_SOFTWARE && attr.config[0] <= PERF_COUNT_SW_TASK_CLOCK.into()
}

pub fn lane(attr: &Attr, event: &str, settings: &Session) -> Lane {
    let cycles =
        attr.pmu == PERF_TYPE_HARDWARE && attr.config[0] as u32 == PERF_COUNT_HW_CPU_CYCLES;
    let weight = if is_clock(attr) {
        ("cpu", "nanoseconds")
    } else {
        (if cycles { "cycles" } else { "events" }, "count")
    };
    let style = Style {
        kind: SessionKind::Cpu,
        mechanism: if attr.is_hardware() {
            "pmu"
        } else {
            "software"
        },
        event: event.to_owned(),
        period: (!attr.has(Flag::Freq)).then_some(attr.period),
        rankings: vec![Ranking {
            by: "event",
            column: 1,
            weight,
        }],
        cpu_time: cycles || is_clock(attr),
        busiest: Some(64),
        ..Style::default()
    };
    Lane {
        style,
        decoder: Box::new(Cpu {
            stacks: settings.stacks(),
            stack: Vec::new(),
        }),
    }
}

/// The probes that sample an event as often as the settings ask.
pub fn plan_event(setup: &Setup, event: &EventSpec) -> Result<Plan, Problem> {
    let settings = setup.settings;
    let asked = settings
        .frequency
        .as_ref()
        .map_or(FREQUENCY, |frequency| frequency.get());
    let frequency = setup
        .node
        .host
        .sysctl("perf_event_max_sample_rate")
        .map_or(asked, |most| asked.min(most.max(1) as u64));
    let mut problems = Vec::new();
    if frequency < asked {
        problems.push(Problem::degraded(
            format!("the kernel allows only {frequency} samples a second"),
            "raise kernel.perf_event_max_sample_rate",
        ));
    }
    let fields = PERF_SAMPLE_IP
        | PERF_SAMPLE_PERIOD
        | if settings.stacks() {
            PERF_SAMPLE_CALLCHAIN
        } else {
            0
        };
    let probe = |found: crate::events::Resolved| {
        let mut attr = match &settings.period {
            // With the period among its fields, a software event is sampled at every occurrence.
            Some(period) => Attr {
                period: period.get(),
                ..found.attr
            }
            .sampling(fields & !PERF_SAMPLE_PERIOD),
            None => Attr {
                period: frequency,
                ..found.attr
            }
            .with(&[Flag::Freq])
            .sampling(fields),
        };
        if is_clock(&attr) {
            attr = attr.with(&[Flag::ExcludeIdle]);
        }
        Probe {
            attr,
            cpus: found.home.cpus().cloned(),
            ..Probe::default()
        }
    };
    let probes: Vec<_> = setup
        .resolver
        .resolve(event)
        .map_err(|problem| problem.about(&event.label))?
        .into_iter()
        .map(probe)
        .collect();
    let rate = if settings.period.is_some() {
        10_000
    } else {
        frequency
    } * if settings.stacks() { 320 } else { 64 };
    Ok(Plan {
        lane: lane(
            &probes
                .first()
                .map_or_else(Attr::default, |probe| probe.attr),
            &event.label,
            settings,
        ),
        probes,
        rate,
        problems,
    })
}

pub fn plan_generic(setup: &Setup, name: &str) -> Result<Plan, Problem> {
    plan_event(
        setup,
        &name
            .parse()
            .map_err(|cause: String| Problem::unsupported(cause, "name an `event`"))?,
    )
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    if let Some(event) = &setup.settings.event {
        return plan_event(setup, event);
    }
    let opens = |probe: &Probe| {
        let cpu = setup
            .node
            .host
            .online()
            .within(probe.cpus.as_ref())
            .iter()
            .next();
        cpu.is_some_and(|cpu| {
            setup
                .node
                .kernel
                .open(&probe.attr.with(&[Flag::Disabled]), Target::Cpu(cpu), None)
                .is_ok()
        })
    };
    let cycles = plan_generic(setup, "cycles").ok().filter(|plan| {
        plan.probes.iter().any(opens) && crate::count::self_test(setup.node).is_ok()
    });
    cycles.map_or_else(|| plan_generic(setup, "cpu-clock"), Ok)
}
