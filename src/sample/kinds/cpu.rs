//! `cpu`: where an event, by default CPU time, is spent.

use std::time::Duration;

use perf_event_open_sys::bindings::*;

use super::{Kind, Needs};
use crate::config::{Session, SessionKind};
use crate::decode::record::Sample;
use crate::kernel::Target;
use crate::model::{
    Attr, CgroupClock, CpuTime, Flag, FoldedValue, Method, Problem, Ranking, SampleType,
};
use crate::runtimes::Urgency;
use crate::sample::decoder::{Decoder, Postponed, Sampler, Sink};
use crate::sample::pairs::round_at_random;
use crate::sample::plan::{EventPlan, Plan, PlannedEvent, RestPlan, Setup};
use crate::sample::recording::Recorded;
use crate::sample::stacks::{self, Callers};
use crate::sample::tally::{WEIGHT, one_sample};
use crate::syntax::EventSpec;
use crate::tasks::{Location, Tasks};
use crate::unwind::UnwindReport;

const DEFAULT_FREQUENCY: u64 = 99;
/// With a fixed period the rate is not known, so the buffers are sized for this.
const ASSUMED_FREQUENCY: u64 = 10_000;

pub struct Cpu;

impl Kind for Cpu {
    fn word(&self) -> SessionKind {
        SessionKind::Cpu
    }

    fn needs(&self) -> Needs {
        Needs {
            code: true,
            every_record: false,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        if let Some(event) = &setup.settings.event {
            let mut plan = with_unwinding(plan_event(setup, event)?, setup);
            plan.rests = plan.events.first().and_then(|event| rest_plan(event.attr));
            return Ok(plan.into());
        }
        if let Ok(cycles) = plan_generic_event(setup, "cycles")
            && cycles.events.iter().any(|event| opens(setup, event))
            && crate::count::self_test(setup.node).is_ok()
        {
            return Ok(with_unwinding(cycles, setup).into());
        }
        Ok(with_unwinding(plan_generic_event(setup, "cpu-clock")?, setup).into())
    }

    fn take_event(&self, recorded: &Recorded, attr: &Attr, name: &str) -> Option<Sampler> {
        let settings = recorded.settings(self.word());
        let callers = if settings.stacks() {
            Callers::recorded(attr, recorded)
        } else {
            Callers::None
        };
        Some(sampler(attr, name, &settings, callers))
    }
}

struct CpuDecoder {
    callers: Callers,
    stack: Vec<Location>,
}

impl Decoder for CpuDecoder {
    #[inline]
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        let Some(weight) = sink.cpus.sample_weight(sample.cpu) else {
            return Ok(());
        };
        let Some(origin) = sink.origin(sample) else {
            return Ok(());
        };
        self.callers.read(origin, sample, sink, &mut self.stack)?;
        let sampled = sink.sampled(origin);
        sink.tally.samples += 1;
        let times = round_at_random(weight);
        let weights = one_sample(sample.period).map(|weight| weight.saturating_mul(times));
        sink.tally.stacks.add(sampled, &self.stack, &weights);
        Ok(())
    }

    fn unwind_report(&mut self, tasks: &Tasks) -> UnwindReport {
        self.callers.end_run(tasks)
    }

    fn urgency(&self) -> Urgency {
        self.callers.urgency()
    }
}

/// The upper half of `config` may name a core type's PMU.
fn is_cycles(attr: &Attr) -> bool {
    attr.pmu == PERF_TYPE_HARDWARE && attr.config[0] as u32 == PERF_COUNT_HW_CPU_CYCLES
}

/// The part of a cgroup's CPU time that the event's samples describe, if they describe any.
fn described_time(attr: &Attr, settings: &Session) -> Option<CpuTime> {
    let scope = settings.scope();
    // Samples of some processes or CPUs say nothing of a cgroup's whole time.
    if !(attr.is_clock() || is_cycles(attr)) || scope.cpus.is_some() || !scope.processes.is_empty()
    {
        return None;
    }
    match (attr.has(Flag::ExcludeUser), attr.has(Flag::ExcludeKernel)) {
        (false, false) => Some(CpuTime::All),
        (false, true) => Some(CpuTime::User),
        (true, false) => Some(CpuTime::Kernel),
        (true, true) => None,
    }
}

fn time_per_sample(attr: &Attr) -> Option<Duration> {
    match (attr.is_clock(), attr.has(Flag::Freq)) {
        (false, _) => None,
        (true, false) => Some(Duration::from_nanos(attr.period)),
        (true, true) => Duration::from_secs(1).checked_div(attr.period.try_into().ok()?),
    }
}

fn sampler(attr: &Attr, event: &str, settings: &Session, callers: Callers) -> Sampler {
    let (name, unit) = if attr.is_clock() {
        ("cpu", "nanoseconds")
    } else if is_cycles(attr) {
        ("cycles", "count")
    } else {
        ("events", "count")
    };
    let method = Method {
        kind: Cpu.word().word(),
        mechanism: if attr.is_hardware() {
            "pmu"
        } else {
            "software"
        },
        event: event.to_owned(),
        period: attr.fixed_period(),
        time_per_sample: time_per_sample(attr),
        rankings: vec![Ranking {
            by: "event",
            column: WEIGHT,
            sample_type: SampleType {
                name,
                unit,
                folded: FoldedValue::Samples,
            },
        }],
        unwinds: callers.are_unwound(),
        clock: described_time(attr, settings).map(CgroupClock::Cpu),
        busiest: Some(64),
        ..Method::default()
    };
    let decoder = CpuDecoder {
        callers,
        stack: Vec::new(),
    };
    Sampler {
        kind: &Cpu,
        method,
        decoder: Box::new(decoder),
    }
}

/// The frequency that the settings ask for, as far as the kernel allows it.
fn allowed_frequency(setup: &Setup, problems: &mut Vec<Problem>) -> u64 {
    let asked = setup
        .settings
        .frequency
        .as_ref()
        .map_or(DEFAULT_FREQUENCY, |frequency| frequency.get());
    let most = setup.node.host.sysctl("perf_event_max_sample_rate");
    let allowed = most.map_or(asked, |most| asked.min(most.max(1) as u64));
    if allowed < asked {
        problems.push(Problem::degraded(
            format!("the kernel allows only {allowed} samples a second"),
            "raise kernel.perf_event_max_sample_rate",
        ));
    }
    allowed
}

fn sampling_attr(mut attr: Attr, settings: &Session, frequency: u64) -> Attr {
    match &settings.period {
        // With the period among its fields, a software event would be sampled at every occurrence.
        Some(period) => attr.period = period.get(),
        None => {
            attr.period = frequency;
            attr = attr.with(&[Flag::Freq]).sampling(PERF_SAMPLE_PERIOD);
        }
    }
    if settings.stacks() {
        attr = attr.sampling(PERF_SAMPLE_CALLCHAIN);
    }
    if attr.is_clock() {
        attr = attr.with(&[Flag::ExcludeIdle]);
    }
    attr.sampling(PERF_SAMPLE_IP)
}

/// Samples an event as often as the settings ask. A chip with several core types has an event for each.
pub fn plan_event(setup: &Setup, event: &EventSpec) -> Result<EventPlan, Problem> {
    let settings = setup.settings;
    let mut problems = Vec::new();
    let frequency = allowed_frequency(setup, &mut problems);
    let resolved = setup.resolver.resolve(event);
    let mut events = Vec::new();
    for found in resolved.map_err(|problem| problem.about(&event.label))? {
        events.push(PlannedEvent {
            attr: sampling_attr(found.attr, settings, frequency),
            cpus: found.home.cpus().cloned(),
            ..PlannedEvent::default()
        });
    }
    let samples_per_second = if settings.period.is_some() {
        ASSUMED_FREQUENCY
    } else {
        frequency
    };
    let attr = events.first().map(|event| event.attr).unwrap_or_default();
    Ok(EventPlan {
        sampler: sampler(&attr, &event.label, settings, Callers::live(&attr, setup)),
        events,
        bytes_per_second: samples_per_second.saturating_mul(stacks::sample_bytes(&attr)),
        problems,
        rests: None,
    })
}

/// With a fixed period, nothing else bounds the samples of a tracepoint, or of an event such as `page-faults`.
fn rest_plan(attr: Attr) -> Option<RestPlan> {
    if attr.is_hardware() || attr.is_clock() || attr.fixed_period().is_none() {
        return None;
    }
    let mut at_switches = attr.without(Flag::ExcludeKernel);
    at_switches.pmu = PERF_TYPE_SOFTWARE;
    at_switches.config[0] = PERF_COUNT_SW_CONTEXT_SWITCHES.into();
    at_switches.period = 1;
    Some(RestPlan {
        followed_by: None,
        are_counted: true,
        stand_ins: Some(vec![PlannedEvent {
            attr: at_switches,
            ..PlannedEvent::default()
        }]),
    })
}

/// Has a plan's samples copy the stack, and its decoder unwind them, if the session asks for that.
fn with_unwinding(mut plan: EventPlan, setup: &Setup) -> EventPlan {
    let Some(plain) = plan.events.first().map(|event| event.attr) else {
        return plan;
    };
    for event in &mut plan.events {
        event.attr = stacks::with_stack_copies(event.attr, setup);
        if event.attr.stack_user > 0 && !setup.languages.is_empty() {
            event.attr.wakeup = 1;
        }
    }
    let attr = plan.events[0].attr;
    let samples_per_second = plan.bytes_per_second / stacks::sample_bytes(&plain);
    plan.bytes_per_second = samples_per_second.saturating_mul(stacks::sample_bytes(&attr));
    let callers = Callers::live(&attr, setup);
    plan.sampler = sampler(&attr, &plan.sampler.method.event, setup.settings, callers);
    plan
}

pub fn plan_generic_event(setup: &Setup, name: &str) -> Result<EventPlan, Problem> {
    let event = name
        .parse()
        .map_err(|cause: String| Problem::unsupported(cause, "name an `event`"))?;
    plan_event(setup, &event)
}

/// Tries an event on the first CPU that has it.
fn opens(setup: &Setup, event: &PlannedEvent) -> bool {
    let cpus = setup.node.host.online().within(event.cpus.as_ref());
    let Some(cpu) = cpus.iter().next() else {
        return false;
    };
    let attr = event.attr.with(&[Flag::Disabled]);
    setup
        .node
        .kernel
        .open(&attr, Target::Cpu(cpu), None)
        .is_ok()
}
