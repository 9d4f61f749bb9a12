//! How a group is counted on this host: its events are resolved, tried, and handed to meters.

use std::io;
use std::time::Duration;

use perf_event_open_sys::bindings::PERF_COUNT_SW_DUMMY;

use super::fit::{Counter, Part, Refusal, fit, self_test};
use super::kernel_engine::KernelEngine;
use super::meter::{EngineSettings, Meter};
use super::per_cpu::PerCpu;
use super::retry::Obstacle;
use super::shared_engine::SharedEngine;
use super::switch_sampler::{MAX_OWN_DESCRIPTORS, Probe, cost_trial};
use crate::config::{self, Config, Engine, Per};
use crate::events::{Home, Recipe, Resolved, Resolver};
use crate::kernel::{Bell, Node, Trial};
use crate::model::{Attr, CpuId, Flag, Problem, State};
use crate::syntax::{CpuList, EventSpec};

/// The settings that decide which events are opened, and where.
#[derive(Clone, Default, PartialEq)]
pub struct Request {
    pub events: Vec<EventSpec>,
    /// On a hybrid CPU, the one core type to count on.
    only_pmu: Option<String>,
    pub cpus: Option<CpuList>,
    pub per_cpu: bool,
    /// The engine, if the group counts per cgroup.
    pub per_cgroup: Option<Engine>,
    pub per_process: bool,
}

impl Request {
    pub fn new(group: &config::Group, recipe: Recipe, config: &Config) -> Self {
        let engine = group.engine.unwrap_or(config.cgroups.engine);
        Self {
            events: recipe.events,
            only_pmu: recipe.only_pmu,
            cpus: group.scope().cpus,
            per_cpu: group.per(Per::Cpu),
            per_cgroup: group.per(Per::Cgroup).then_some(engine),
            per_process: group.per(Per::Process),
        }
    }
}

#[derive(Default)]
pub struct Plan {
    /// The meters of CPUs and cgroups.
    pub meters: Vec<Box<dyn Meter>>,
    pub process_parts: Vec<Part>,
    /// What those take of one switch.
    pub process_cost: Duration,
    /// The events that processes count in user space only.
    pub user_only: Vec<usize>,
    pub engines: Vec<Engine>,
    pub notes: Vec<String>,
    pub problems: Vec<Problem>,
    /// What is not counted, for a reason that may pass.
    pub obstacles: Vec<Obstacle>,
    /// The parts that had an online CPU, before they were split to fit.
    pub tried: Vec<Part>,
    pub refusals: Vec<Refusal>,
}

/// One part for each PMU that the events live on, and the problems of events that have no place in any.
fn resolve(node: &Node, resolver: &Resolver, request: &Request) -> (Vec<Part>, Vec<Problem>) {
    let self_test = std::cell::LazyCell::new(|| self_test(node));
    let needs_core_pmu =
        |one: &Resolved| one.attr.is_hardware() && !matches!(one.home, Home::Uncore { .. });
    let mut parts = Vec::new();
    let mut problems = Vec::new();
    for (event, spec) in request.events.iter().enumerate() {
        let found = resolver.resolve(spec).and_then(|found| {
            if found.iter().any(needs_core_pmu) {
                (*self_test).clone()?;
            }
            Ok(found)
        });
        match found {
            Ok(found) => {
                for resolved in found {
                    add_to_its_part(&mut parts, request, event, resolved);
                }
            }
            Err(problem) => problems.push(problem.about(&spec.label)),
        }
    }
    (parts, problems)
}

fn add_to_its_part(parts: &mut Vec<Part>, request: &Request, event: usize, resolved: Resolved) {
    let cpus = match (&resolved.home, &request.only_pmu) {
        (Home::Cores { pmu, .. }, Some(only)) if pmu != only => return,
        (Home::Anywhere, _) => request.cpus.clone(),
        (Home::Cores { cpus, .. }, _) => Some(cpus.within(request.cpus.as_ref())),
        (Home::Uncore { cpus, .. }, _) => Some(cpus.clone()),
    };
    let counter = Counter {
        event,
        attr: resolved.attr,
        scale: resolved.scale,
    };
    match parts.iter_mut().find(|part| part.home == resolved.home) {
        Some(part) => part.counters.push(counter),
        None => parts.push(Part {
            counters: vec![counter],
            home: resolved.home,
            cpus,
        }),
    }
}

/// Without free descriptors, events would seem absent from sysfs and groups would seem too large for the PMU.
fn check_free_descriptors(request: &Request) -> io::Result<()> {
    let mut held = Vec::new();
    for _ in 0..request.events.len() + MAX_OWN_DESCRIPTORS {
        held.push(Bell::new()?);
    }
    Ok(())
}

impl Plan {
    /// A plan that counts nothing.
    pub fn impossible(problem: Problem) -> Self {
        Self {
            problems: vec![problem],
            ..Self::default()
        }
    }

    pub fn new(
        node: &Node,
        resolver: &Resolver,
        request: &Request,
        settings: &EngineSettings,
    ) -> Self {
        if let Err(error) = check_free_descriptors(request) {
            return Self::impossible(node.explain(&Attr::software(PERF_COUNT_SW_DUMMY), &error));
        }
        let (parts, problems) = resolve(node, resolver, request);
        let mut plan = Self {
            problems,
            ..Self::default()
        };
        let online = node.host.online();
        for part in parts {
            let Some(cpu) = online.iter().find(|cpu| part.runs_on(*cpu)) else {
                continue;
            };
            plan.tried.push(part.clone());
            if request.per_process && !part.is_uncore() {
                plan.add_process_parts(node, part.clone());
            }
            if request.per_cpu || request.per_cgroup.is_some() || part.is_uncore() {
                let fitting = fit(node, part, Some(cpu), &mut plan.refusals);
                if fitting.len() > 1 {
                    plan.notes.push(format!(
                        "split into {} groups that take turns, since the events do not fit together",
                        fitting.len()
                    ));
                }
                for part in fitting {
                    plan.add_meters(node, request, settings, part, cpu);
                }
            }
        }
        for part in &plan.process_parts {
            let trial = Trial::Switch(part.attrs().collect());
            plan.process_cost += node.event_cost(&trial, part.home.cpus(), &mut plan.problems);
        }
        plan.explain_refusals(request);
        if plan.counts_nothing() && plan.problems.is_empty() {
            plan.problems.push(Problem::new(
                State::Failed,
                "none of the group's CPUs is online",
                "correct `cpus`",
            ));
        }
        plan
    }

    pub fn counts_nothing(&self) -> bool {
        self.meters.is_empty() && self.process_parts.is_empty()
    }

    /// Whether an online CPU could count events that this plan does not open there. A core type's PMU may list only
    /// those of its CPUs that are online, so the events are resolved afresh.
    pub fn lacks_online_cpus(&self, node: &Node, resolver: &Resolver, request: &Request) -> bool {
        let is_planned = |part: &Part, cpu: CpuId| {
            let mut same_pmu = self.tried.iter().filter(|tried| tried.pmu() == part.pmu());
            // The meter of an uncore PMU follows its CPUs by itself.
            same_pmu.any(|tried| tried.is_uncore() || tried.runs_on(cpu))
        };
        let online = node.host.online();
        let (parts, _) = resolve(node, resolver, request);
        parts.iter().any(|part| {
            let mut cpus = online.iter().filter(|cpu| part.runs_on(*cpu));
            cpus.any(|cpu| !is_planned(part, cpu))
        })
    }

    /// Events that are refused for one reason make one problem.
    fn explain_refusals(&mut self, request: &Request) {
        for refusal in &self.refusals {
            let mut labels = Vec::new();
            for other in &self.refusals {
                let label = request.events[other.counter.event].label.as_str();
                if other.problem == refusal.problem && !labels.contains(&label) {
                    labels.push(label);
                }
            }
            let problem = refusal.problem.clone().about(labels.join(", "));
            if !self.problems.contains(&problem) {
                self.problems.push(problem);
            }
            if refusal.problem.state == State::Failed {
                self.obstacles.push(Obstacle::Event {
                    attr: refusal.counter.attr,
                    cpu: refusal.cpu,
                });
            }
        }
    }

    fn add_process_parts(&mut self, node: &Node, mut part: Part) {
        // The agent's own thread may be on a core of another type, where a trial would never run.
        if part.home != Home::Anywhere {
            self.process_parts.push(part);
            return;
        }
        let mut refusals = Vec::new();
        let mut fitting = fit(node, part.clone(), None, &mut refusals);
        let is_denial = |refusal: &&Refusal| refusal.problem.state == State::Denied;
        if let Some(denial) = refusals.iter().find(is_denial) {
            let problem = denial.problem.clone();
            self.problems
                .push(problem.about("counting user space only"));
            for counter in &mut part.counters {
                if !counter.attr.has(Flag::ExcludeKernel) && !counter.attr.has(Flag::ExcludeUser) {
                    counter.attr = counter.attr.with(&[Flag::ExcludeKernel, Flag::ExcludeHv]);
                    self.user_only.push(counter.event);
                }
            }
            refusals.clear();
            fitting = fit(node, part, None, &mut refusals);
        }
        self.refusals.append(&mut refusals);
        self.process_parts.append(&mut fitting);
    }

    /// The engine that counts a part per cgroup. If none does, the reason is added to the problems.
    fn choose_engine(
        &mut self,
        node: &Node,
        wanted: Engine,
        part: &Part,
        cpu: CpuId,
    ) -> Option<Engine> {
        if let Err(problem) = &node.directory.tree.hierarchy {
            self.problems.push(problem.clone());
            return None;
        }
        if wanted == Engine::Kernel {
            return Some(Engine::Kernel);
        }
        let probed = Probe::start(node, part, cpu).and_then(|probe| probe.wait(node));
        let Err(problem) = probed else {
            return Some(Engine::Shared);
        };
        if problem.state == State::Failed {
            let part = part.clone();
            self.obstacles.push(Obstacle::SharedEngine { part, cpu });
        }
        if wanted == Engine::Auto {
            self.notes.push(problem.cause);
            return Some(Engine::Kernel);
        }
        self.problems.push(problem);
        None
    }

    fn add_meters(
        &mut self,
        node: &Node,
        request: &Request,
        settings: &EngineSettings,
        part: Part,
        cpu: CpuId,
    ) {
        if part.is_uncore() {
            self.meters.push(Box::new(PerCpu::new(part)));
            return;
        }
        let engine = request
            .per_cgroup
            .and_then(|wanted| self.choose_engine(node, wanted, &part, cpu));
        if let Some(engine) = engine
            && !self.engines.contains(&engine)
        {
            self.engines.push(engine);
        }
        if engine == Some(Engine::Shared) {
            let cost = node.event_cost(&cost_trial(&part), part.home.cpus(), &mut self.problems);
            let meter = SharedEngine::new(node, part, settings.clone(), request.per_cpu, cost);
            self.meters.push(Box::new(meter));
            return;
        }
        if request.per_cpu {
            self.meters.push(Box::new(PerCpu::new(part.clone())));
        }
        if engine == Some(Engine::Kernel) {
            let trial = Trial::Switch(part.attrs().collect());
            let cost = node.event_cost(&trial, part.home.cpus(), &mut self.problems);
            let meter = KernelEngine::new(node, part, settings.selection.clone(), cost);
            self.meters.push(Box::new(meter));
        }
    }
}
