//! One configured group: its events resolved, tried, and handed to meters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::fit::{Counter, Part, fit, self_test};
use super::kernel_engine::{KernelEngine, cgroups_work};
use super::ledger::Ledger;
use super::per_cpu::PerCpu;
use super::per_process::PerProcess;
use super::shared_engine::{SharedEngine, probe};
use super::{Context, Meter};
use crate::config::{self, Cgroups, Config, Engine, Per};
use crate::events::{Home, Recipe, Resolver, recipe};
use crate::identity::Selection;
use crate::kernel::{Node, Target};
use crate::model::{
    Block, CpuId, Family, Flag, Labels, Problem, Report, Series, Source, State, Tier,
};

/// How soon a group that failed altogether is tried again.
const RETRY: Duration = Duration::from_secs(30);

pub struct Group {
    settings: config::Group,
    cgroups: Cgroups,
    recipe: Result<Recipe, Problem>,
    ledger: Ledger,
    meters: Vec<Box<dyn Meter>>,
    engines: Vec<Engine>,
    notes: Vec<String>,
    problems: Vec<Problem>,
    /// Whether perf events follow cgroups, and when that was last tried.
    cgroup_check: Option<(Instant, Option<Result<(), Problem>>)>,
    planned: Option<Instant>,
}

impl Group {
    pub fn new(node: &Node, settings: &config::Group, config: &Config) -> Self {
        let recipe = recipe(settings, node.host.machine.chip);
        let ledger = Ledger::new(
            settings.name(),
            recipe.as_ref().unwrap_or(&Recipe::default()),
            node.directory.clone(),
            config.cgroups.linger.0,
        );
        let (meters, engines, notes, problems) = Default::default();
        let (settings, cgroups) = (settings.clone(), config.cgroups.clone());
        Self {
            settings,
            cgroups,
            recipe,
            ledger,
            meters,
            engines,
            notes,
            problems,
            cgroup_check: None,
            planned: None,
        }
    }

    pub fn is_made_from(&self, settings: &config::Group, config: &Config) -> bool {
        self.settings == *settings && self.cgroups == config.cgroups
    }

    pub fn meters(&self) -> impl Iterator<Item = &dyn Meter> {
        self.meters.iter().map(|meter| &**meter)
    }

    pub fn wants_plan(&self) -> bool {
        let failed = self.meters.is_empty()
            && self
                .problems
                .iter()
                .any(|problem| problem.state == State::Failed);
        self.planned
            .is_none_or(|planned| failed && planned.elapsed() > RETRY)
    }

    pub fn close(&mut self) {
        self.meters
            .drain(..)
            .for_each(|mut meter| meter.read(&mut self.ledger));
        self.problems = vec![Problem::paused()];
        self.planned = None;
    }

    /// One part for each PMU that the events live on.
    fn resolve(&mut self, node: &Node, resolver: &Resolver, recipe: &Recipe) -> Vec<Part> {
        let (mut parts, mut tested) = (Vec::<Part>::new(), None);
        let narrowed = self.settings.scope().cpus;
        for (event, spec) in recipe.events.iter().enumerate() {
            let found = resolver.resolve(spec).and_then(|found| {
                let on_cores = found
                    .iter()
                    .any(|one| one.attr.is_hardware() && !matches!(one.home, Home::Uncore { .. }));
                if on_cores {
                    tested
                        .get_or_insert_with(|| self_test(node))
                        .clone()
                        .map(|()| found)
                } else {
                    Ok(found)
                }
            });
            for resolved in found
                .map_err(|problem| self.problems.push(problem.about(&spec.label)))
                .unwrap_or_default()
            {
                let cpus = match (&resolved.home, &recipe.only_pmu) {
                    (Home::Cores { pmu, .. }, Some(only)) if pmu != only => continue,
                    (Home::Anywhere, _) => narrowed.clone(),
                    (Home::Cores { cpus, .. }, _) => Some(cpus.within(narrowed.as_ref())),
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
        }
        parts
    }

    pub fn plan(&mut self, node: &Node, resolver: &Resolver) {
        (self.planned, self.problems, self.engines, self.notes) =
            (Some(Instant::now()), Vec::new(), Vec::new(), Vec::new());
        let recipe = match self.recipe.clone() {
            Ok(recipe) => recipe,
            Err(problem) => return self.problems.push(problem),
        };
        let (mut refused, online) = (Vec::new(), node.host.online());
        for part in self.resolve(node, resolver, &recipe) {
            let Some(cpu) = online.within(part.cpus.as_ref()).iter().next() else {
                continue;
            };
            let uncore = matches!(part.home, Home::Uncore { .. });
            if self.settings.per(Per::Process) && !uncore {
                self.plan_processes(node, part.clone(), &mut refused);
            }
            if self.settings.per(Per::Cpu) || self.settings.per(Per::Cgroup) || uncore {
                let parts = fit(node, part, Target::Cpu(cpu), &mut refused);
                if parts.len() > 1 {
                    self.notes.push(format!(
                        "split into {} groups that take turns, since the events do not fit together",
                        parts.len()
                    ));
                }
                parts
                    .into_iter()
                    .for_each(|part| self.plan_cpus(node, part, cpu));
            }
        }
        // Events that are refused for one reason make one problem.
        for (_, problem) in &refused {
            let mut events: Vec<_> = refused
                .iter()
                .filter(|other| other.1 == *problem)
                .map(|other| &*recipe.events[other.0.event].label)
                .collect();
            events.dedup();
            self.problems.push(problem.clone().about(events.join(", ")));
        }
        let known = |input: &&str| {
            *input == crate::syntax::Formula::DURATION
                || recipe
                    .events
                    .iter()
                    .any(|event| event.label.eq_ignore_ascii_case(input))
        };
        for input in recipe
            .derived
            .values()
            .flat_map(|formula| formula.inputs())
            .filter(|input| !known(input))
        {
            self.problems.push(Problem::unsupported(
                format!("a formula uses {input}, which the preset lacks on this chip"),
                "narrow the group with `when`",
            ));
        }
        if self.meters.is_empty() && self.problems.is_empty() {
            self.problems.push(Problem::new(
                State::Failed,
                "none of the group's CPUs is online",
                "correct `cpus`",
            ));
        }
    }

    fn plan_processes(
        &mut self,
        node: &Node,
        mut part: Part,
        refused: &mut Vec<(Counter, Problem)>,
    ) {
        let (own, mut denied) = (Target::Thread(0, None), Vec::new());
        // The agent's own thread may be on a core of another type, where the trial would never run.
        let try_out = |part: Part, refused: &mut Vec<_>| {
            if part.home == Home::Anywhere {
                fit(node, part, own, refused)
            } else {
                vec![part]
            }
        };
        let mut parts = try_out(part.clone(), &mut denied);
        if let Some((_, problem)) = denied
            .iter()
            .find(|(_, problem)| problem.state == State::Denied)
        {
            self.problems
                .push(problem.clone().about("counting user space only"));
            for counter in part.counters.iter_mut().filter(|counter| {
                !counter.attr.has(Flag::ExcludeKernel) && !counter.attr.has(Flag::ExcludeUser)
            }) {
                counter.attr = counter.attr.with(&[Flag::ExcludeKernel, Flag::ExcludeHv]);
                self.ledger.user_only.push(counter.event);
            }
            denied.clear();
            parts = try_out(part, &mut denied);
        }
        refused.append(&mut denied);
        let scope = self.settings.scope();
        let within = scope
            .cgroups
            .is_some()
            .then(|| Selection::new(&self.cgroups, &scope));
        for part in parts {
            self.meters.push(Box::new(PerProcess::new(
                part,
                scope.processes.clone(),
                within.clone(),
                self.cgroups.linger.0,
            )));
        }
    }

    /// The engine that counts a part per cgroup, if any does.
    fn choose_engine(&mut self, node: &Node, part: &Part, cpu: CpuId) -> Result<Engine, Problem> {
        node.directory
            .tree
            .hierarchy
            .as_ref()
            .map_err(Clone::clone)?;
        match self.settings.engine.unwrap_or(self.cgroups.engine) {
            Engine::Kernel => Ok(Engine::Kernel),
            Engine::Shared => probe(node, part, cpu).map(|()| Engine::Shared),
            Engine::Auto => probe(node, part, cpu)
                .map(|()| Engine::Shared)
                .or_else(|problem| {
                    self.notes.push(problem.cause);
                    Ok(Engine::Kernel)
                }),
        }
    }

    fn plan_cpus(&mut self, node: &Node, part: Part, cpu: CpuId) {
        let uncore = matches!(part.home, Home::Uncore { .. });
        let per_cpu = self.settings.per(Per::Cpu) || uncore;
        let wanted = (self.settings.per(Per::Cgroup) && !uncore)
            .then(|| self.choose_engine(node, &part, cpu));
        let engine =
            wanted.and_then(|engine| engine.map_err(|problem| self.problems.push(problem)).ok());
        self.engines
            .extend(engine.filter(|engine| !self.engines.contains(engine)));
        let selection = Selection::new(&self.cgroups, &self.settings.scope());
        if engine == Some(Engine::Shared) {
            return self.meters.push(Box::new(SharedEngine::new(
                node,
                part,
                selection,
                per_cpu,
                self.cgroups.max_switch_rate.get(),
            )));
        }
        if per_cpu {
            self.meters.push(Box::new(PerCpu::new(part.clone())));
        }
        if engine.is_some() {
            self.meters
                .push(Box::new(KernelEngine::new(part, selection)));
        }
    }

    pub fn reconcile(&mut self, context: &Context) {
        self.meters
            .iter_mut()
            .for_each(|meter| meter.reconcile(context, &mut self.ledger));
        let settled = |(tried, result): &(Instant, _)| {
            *result == Some(Ok(())) || tried.elapsed() < Duration::from_secs(5)
        };
        if !self.engines.is_empty() && !self.cgroup_check.as_ref().is_some_and(settled) {
            self.cgroup_check = context
                .cpus
                .iter()
                .next()
                .map(|spell| (Instant::now(), cgroups_work(context.node, spell.cpu)));
        }
    }

    pub fn read(&mut self, cgroup_limit: usize) -> Report {
        self.meters
            .iter_mut()
            .for_each(|meter| meter.read(&mut self.ledger));
        let mut blocks = self.ledger.close_interval(cgroup_limit);
        let name = self.settings.name();
        let info = |engine: &Engine| {
            Series::gauge(
                Family::GroupInfo,
                Labels::new(&[("group", name), ("engine", engine.word())]),
                1.0,
            )
        };
        blocks.push(Arc::new(Block::unowned(
            Tier::Health,
            self.engines.iter().map(info).collect(),
        )));
        let check = self
            .cgroup_check
            .as_ref()
            .and_then(|check| check.1.clone()?.err());
        let mut problems = Vec::new();
        for problem in self
            .problems
            .iter()
            .cloned()
            .chain(check)
            .chain(self.ledger.problems.drain(..))
        {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        let engines = self
            .engines
            .iter()
            .map(|engine| format!("{} engine", engine.word()));
        let detail = engines
            .chain(self.notes.iter().cloned())
            .collect::<Vec<_>>()
            .join("; ");
        Report {
            source: Source::new(
                "group",
                name.into(),
                !self.meters.is_empty(),
                detail,
                problems,
            ),
            blocks,
            profile: None,
        }
    }
}
