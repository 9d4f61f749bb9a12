//! One configured group, through plans, pauses and reloads.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cpus::Cpus;
use super::kernel_engine::cgroups_work;
use super::meter::{Context, EngineSettings, Meter};
use super::per_process::{PerProcess, ProcessSettings};
use super::plan::{Plan, Request};
use super::retry::Retry;
use super::totals::GroupTotals;
use crate::config::{self, Config, Per};
use crate::events::{Recipe, Resolver, recipe};
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{Block, Family, Labels, Overhead, Problem, Report, Series, Source, Text, Tier};
use crate::syntax::Body;

/// How often to try again whether perf events follow cgroups, until they do.
const CGROUP_CHECK_INTERVAL: Duration = Duration::from_secs(5);

enum State {
    Unplanned,
    Paused,
    Planned(Box<Plan>),
}

/// Whether perf events follow cgroups on this host.
enum CgroupSupport {
    Untried,
    Works,
    /// There is no problem to report while there is no cgroup to try.
    Doubtful {
        tried: Instant,
        problem: Option<Problem>,
    },
}

/// A group's settings, by how a change to them is applied.
struct Settings {
    /// A change needs a new plan. A preset has no events on some chips.
    request: Result<Request, Problem>,
    /// A change needs a new plan. Empty unless an event's name may be a vendor's.
    event_files: Vec<PathBuf>,
    /// A change is passed on to the meters.
    engine: EngineSettings,
}

pub struct Group {
    name: Text,
    /// `None` until the group is first configured.
    settings: Option<Settings>,
    state: State,
    totals: GroupTotals,
    /// Unlike the plan's meters this outlives a plan, since it remembers which processes were chosen.
    processes: Option<PerProcess>,
    retry: Retry,
    cgroup_support: CgroupSupport,
    /// [`Cpus::arrivals`] when the plan was last compared with the online CPUs.
    cpu_arrivals: u64,
}

impl Settings {
    fn new(group: &config::Group, recipe: &Result<Recipe, Problem>, config: &Config) -> Self {
        let mut events = recipe.iter().flat_map(|recipe| &recipe.events);
        let event_files = if events.any(|event| matches!(event.body, Body::Named(_))) {
            config.event_files.to_vec()
        } else {
            Vec::new()
        };
        Self {
            request: recipe
                .clone()
                .map(|recipe| Request::new(group, recipe, config)),
            event_files,
            engine: EngineSettings {
                selection: Selection::new(&config.cgroups, &group.scope()),
                max_switch_rate: config.cgroups.max_switch_rate.get(),
            },
        }
    }

    fn needs_same_plan_as(&self, other: &Self) -> bool {
        self.request == other.request && self.event_files == other.event_files
    }
}

impl Group {
    pub fn new(node: &Node, name: &str) -> Self {
        Self {
            name: name.into(),
            settings: None,
            state: State::Unplanned,
            totals: GroupTotals::new(name, node.directory.clone()),
            processes: None,
            retry: Retry::default(),
            cgroup_support: CgroupSupport::Untried,
            cpu_arrivals: 0,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Takes on settings. Events are closed only if other events are wanted, or wanted elsewhere. None is opened.
    pub fn configure(&mut self, node: &Node, group: &config::Group, config: &Config) {
        let recipe = recipe(group, node.host.machine.chip);
        let settings = Settings::new(group, &recipe, config);
        // What was counted so far falls under the old settings.
        self.read_meters();
        let old = self.settings.as_ref();
        if !old.is_some_and(|old| old.needs_same_plan_as(&settings)) {
            self.close();
            self.retry = Retry::default();
            self.totals
                .keep_only(settings.request.as_ref().unwrap_or(&Request::default()));
        }
        if let State::Planned(plan) = &mut self.state {
            for meter in &mut plan.meters {
                meter.configure_engine(&settings.engine);
            }
        }
        let selection = &settings.engine.selection;
        self.totals
            .set_formulas(&recipe.unwrap_or_default().derived);
        self.totals.cgroups.configure(selection, config);
        if group.per(Per::Process) {
            let scope = group.scope();
            let processes = self.processes.get_or_insert_default();
            processes.configure(ProcessSettings {
                chosen: scope.processes,
                within: scope.cgroups.map(|_| selection.clone()),
                linger: config.cgroups.linger.0,
            });
        } else {
            self.processes = None;
        }
        self.settings = Some(settings);
    }

    fn plan(&self) -> Option<&Plan> {
        match &self.state {
            State::Planned(plan) => Some(plan),
            State::Unplanned | State::Paused => None,
        }
    }

    pub fn meters(&self) -> impl Iterator<Item = &dyn Meter> {
        let planned = self.plan().into_iter().flat_map(|plan| &plan.meters);
        let processes = self.processes.iter().filter(|meter| meter.has_events());
        let processes = processes.map(|meter| meter as &dyn Meter);
        planned.map(Box::as_ref).chain(processes)
    }

    fn for_each_meter(&mut self, mut action: impl FnMut(&mut dyn Meter, &mut GroupTotals)) {
        if let State::Planned(plan) = &mut self.state {
            for meter in &mut plan.meters {
                action(meter.as_mut(), &mut self.totals);
            }
        }
        if let Some(processes) = &mut self.processes
            && processes.has_events()
        {
            action(processes, &mut self.totals);
        }
    }

    fn read_meters(&mut self) {
        self.for_each_meter(|meter, totals| meter.read(totals));
    }

    /// Reads every event for the last time, and closes it.
    fn close(&mut self) {
        self.read_meters();
        self.totals.stop_clock();
        self.state = State::Unplanned;
        self.retry.end_trial();
        if let Some(processes) = &mut self.processes {
            processes.close();
        }
    }

    pub fn pause(&mut self) {
        self.close();
        self.state = State::Paused;
    }

    /// Plans the group if it has no plan, or if more of it can be counted now than when it was planned.
    pub fn plan_if_needed<'a>(
        &mut self,
        node: &Node,
        cpus: &Cpus,
        resolver: impl Fn() -> &'a Resolver<'a>,
    ) {
        let Some(settings) = &self.settings else {
            return;
        };
        let cpu_arrived = self.cpu_arrivals != cpus.arrivals();
        self.cpu_arrivals = cpus.arrivals();
        if let State::Planned(plan) = &mut self.state {
            let Ok(request) = &settings.request else {
                return;
            };
            let lacks_cpus = cpu_arrived && plan.lacks_online_cpus(node, resolver(), request);
            if !lacks_cpus && !self.retry.can_count_more(node, plan) {
                return;
            }
        }
        let request = settings.request.clone();
        let engine_settings = settings.engine.clone();
        self.close();
        let plan = match request {
            Ok(request) => Plan::new(node, resolver(), &request, &engine_settings),
            Err(problem) => Plan::impossible(problem),
        };
        self.totals.follow_plan(&plan);
        if let Some(processes) = &mut self.processes {
            processes.open(node, plan.process_parts.clone(), plan.process_cost);
        }
        self.retry.wait();
        self.state = State::Planned(Box::new(plan));
    }

    /// When the trial of something that failed before is over, if one is under way.
    pub fn trial_end(&self) -> Option<Instant> {
        self.retry.trial_end()
    }

    pub fn reconcile(&mut self, context: &Context) {
        self.for_each_meter(|meter, totals| meter.reconcile(context, totals));
        if self.meters().next().is_some() {
            self.totals.start_clock();
        }
        if self.counts_cgroups() {
            self.check_cgroup_support(context);
        }
    }

    fn counts_cgroups(&self) -> bool {
        self.plan().is_some_and(|plan| !plan.engines.is_empty())
    }

    fn check_cgroup_support(&mut self, context: &Context) {
        let is_due = match &self.cgroup_support {
            CgroupSupport::Untried => true,
            CgroupSupport::Works => false,
            CgroupSupport::Doubtful { tried, .. } => tried.elapsed() >= CGROUP_CHECK_INTERVAL,
        };
        if is_due && let Some(period) = context.cpus.iter().next() {
            self.cgroup_support = match cgroups_work(context.node, period.cpu) {
                Some(Ok(())) => CgroupSupport::Works,
                other => CgroupSupport::Doubtful {
                    tried: Instant::now(),
                    problem: other.and_then(Result::err),
                },
            };
        }
    }

    /// Each problem once.
    fn problems(&self) -> Vec<Problem> {
        let mut all = match &self.state {
            State::Planned(plan) => plan.problems.clone(),
            State::Paused => return vec![Problem::paused()],
            State::Unplanned => Vec::new(),
        };
        all.extend(self.totals.problems());
        if self.counts_cgroups() {
            if let CgroupSupport::Doubtful { problem, .. } = &self.cgroup_support {
                all.extend(problem.clone());
            }
            all.extend(self.totals.cgroups.problems());
        }
        all.extend(self.meters().flat_map(Meter::problems));
        let mut distinct = Vec::new();
        for problem in all {
            if !distinct.contains(&problem) {
                distinct.push(problem);
            }
        }
        distinct
    }

    /// Reads every event, and ends the interval.
    pub fn report(&mut self) -> Report {
        self.read_meters();
        let mut blocks = self.totals.end_interval();
        let mut info = Vec::new();
        let mut details = Vec::new();
        for engine in self.totals.engines() {
            let labels = Labels::new(&[("group", &self.name), ("engine", engine.word())]);
            info.push(Series::gauge(Family::GroupInfo, labels, 1.0));
            details.push(format!("{} engine", engine.word()));
        }
        if let Some(overhead) = self
            .meters()
            .filter_map(Meter::overhead)
            .reduce(Overhead::with)
        {
            info.extend(overhead.series(&self.name));
            details.push(overhead.to_string());
        }
        blocks.push(Arc::new(Block::unowned(Tier::Health, info)));
        if let Some(plan) = self.plan() {
            details.extend_from_slice(&plan.notes);
        }
        let is_working = self.meters().next().is_some();
        let detail = details.join("; ");
        let name = self.name.clone();
        Report {
            source: Source::new("group", name, is_working, detail, self.problems()),
            blocks,
            latest: None,
        }
    }
}
