//! Measures one workload with a counting group or a session, as a config would.

use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};
use strum::VariantArray;

use super::workload::{Running, Work, heavy};
use crate::config::{Config, SymbolDepth};
use crate::count::Counting;
use crate::host::{Chip, Host};
use crate::kernel::Node;
use crate::model::{
    Family, FinishedRun, Level, LevelWaits, Problem, Profile, SessionEvent, State, Text,
};
use crate::sample::{Assignment, SessionThread};
use crate::symbols::{ModuleKey, ModuleStore, Settings};

const SAMPLING_TIME: Duration = Duration::from_secs(3);
/// A prime, and high enough for the split to be known within a point or two.
const FREQUENCY: u64 = 997;
/// Sixteen times the usual rate of SPE and IBS, since a chase from memory runs few operations.
const MEMORY_PERIOD: u64 = 65_536;
const PEBS_PERIOD: u64 = 2003;

fn failure(cause: impl ToString) -> Problem {
    Problem::new(State::Failed, cause.to_string(), "run `pmuscope doctor`")
}

fn config_of(settings: &Value) -> Result<Config, Problem> {
    Config::parse(&settings.to_string()).map_err(failure)
}

/// The total of a group that counts one event in one process.
fn read_total(counting: &mut Counting) -> Result<f64, Problem> {
    let reports = counting.read();
    let report = reports
        .first()
        .ok_or_else(|| failure("the group is missing"))?;
    if report.source.state > State::Degraded
        && let Some(problem) = report.source.problems.first()
    {
        return Err(problem.clone());
    }
    let series = report.blocks.iter().flat_map(|block| block.series.iter());
    let counts = series.filter(|series| series.family == Family::ProcessEvents);
    Ok(counts.map(|series| series.value.sum()).sum())
}

pub fn count(node: &Node, event: &str, work: Work) -> Result<f64, Problem> {
    let mut workload = Running::prepare(work).map_err(failure)?;
    let group = json!({"name": "verify", "events": [event], "processes": [workload.pid()], "per": ["process"]});
    let mut counting = Counting::new(
        node.clone(),
        &config_of(&json!({"counters": [group], "sessions": []}))?,
    );
    let before = read_total(&mut counting)?;
    workload
        .begin()
        .and_then(|()| workload.await_step())
        .map_err(failure)?;
    Ok(read_total(&mut counting)? - before)
}

fn start_store(node: &Node) -> Result<ModuleStore, Problem> {
    ModuleStore::start(node.host.clone(), Settings::live(&Config::default())).map_err(failure)
}

/// One run of a session on a workload.
fn sample(
    node: &Node,
    store: ModuleStore,
    mut session: Value,
    work: Work,
) -> Result<Arc<FinishedRun>, Problem> {
    let mut workload = Running::prepare(work).map_err(failure)?;
    session["processes"] = json!([workload.pid()]);
    session["duration"] = json!("1h");
    session["every"] = json!("1h");
    session["cpu_budget"] = json!("100%");
    let config = Arc::new(config_of(&json!({"counters": [], "sessions": [session]}))?);
    let assignment = config
        .sessions()
        .find_map(|one| Assignment::new(&node.host, &config, one));
    let assignment = assignment.ok_or_else(|| failure("the session is missing"))?;
    let (sender, events) = mpsc::sync_channel(4);
    let report = move |event| drop(sender.send(event));
    let thread = SessionThread::start("verify", node.clone(), store, report).map_err(failure)?;
    thread.sample(Arc::new(assignment));
    for event in events {
        match event {
            SessionEvent::Opened { .. } => {
                workload.begin().map_err(failure)?;
                std::thread::sleep(SAMPLING_TIME);
                thread.pause();
            }
            SessionEvent::Finished(run) => return Ok(run),
            SessionEvent::Failed(problem) => return Err(problem),
            // Another tool holds the PMU, which says nothing of the numbers.
            SessionEvent::Skipped(problem) => {
                return Err(Problem::unsupported(problem.cause, problem.remedy));
            }
            SessionEvent::Paused => {}
        }
    }
    Err(failure("the session ended without a run"))
}

/// The name of `heavy`, which in a stripped binary is its address.
fn name_of_heavy(store: &ModuleStore) -> Option<Text> {
    let address = heavy as *const () as u64;
    let mut mappings = Host::own_mappings().into_iter();
    let mapping = mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))?;
    let offset = address - mapping.start + mapping.offset;
    let key = ModuleKey::File {
        mapping: Arc::new(mapping),
        lineage: vec![std::process::id()],
    };
    let module = store.open(key, None, SymbolDepth::Elf);
    store
        .inspect(&module, &[offset], &[])
        .symbols
        .pop()?
        .function
}

/// The share of the split workload's weight that a `cpu` session gives its heavier function.
pub fn split_share(node: &Node) -> Result<f64, Problem> {
    // This reads the symbols first, so that the run does not have to wait for them.
    let store = start_store(node)?;
    let name =
        name_of_heavy(&store).ok_or_else(|| failure("the agent's own functions have no names"))?;
    let run = sample(
        node,
        store,
        json!({"kind": "cpu", "frequency": FREQUENCY}),
        Work::Split,
    )?;
    let profile =
        Profile::of_run(&"verify".into(), &run).filter(|profile| profile.total_weight() > 0);
    let profile = profile.ok_or_else(|| failure("the session took no sample"))?;
    let rows = profile
        .rows
        .iter()
        .filter(|row| profile.function(row.own).name == name);
    Ok(rows.map(|row| row.weight).sum::<u64>() as f64 / profile.total_weight() as f64)
}

/// The timed loads of a chase.
#[derive(Clone)]
pub struct Loads {
    by_level: LevelWaits,
}

impl Loads {
    pub fn samples(&self, levels: &[Level]) -> u64 {
        levels
            .iter()
            .map(|level| self.by_level.0[*level as usize].samples)
            .sum()
    }

    pub fn cycles(&self, levels: &[Level]) -> u64 {
        levels
            .iter()
            .map(|level| self.by_level.0[*level as usize].cycles)
            .sum()
    }

    pub fn all_cycles(&self) -> u64 {
        self.cycles(Level::VARIANTS)
    }
}

pub fn loads(node: &Node, chase: Work) -> Result<Loads, Problem> {
    // Intel's period counts slow loads, and the others' all operations.
    let period = match node.host.machine.chip {
        Chip::Intel { .. } => PEBS_PERIOD,
        _ => MEMORY_PERIOD,
    };
    let session = json!({"kind": "memory", "operations": ["load"], "mode": "user", "period": period, "symbols": "none"});
    let run = sample(node, start_store(node)?, session, chase)?;
    let mut waits = LevelWaits::default();
    for levels in run
        .stacks
        .iter()
        .filter_map(|samples| samples.levels.as_ref())
    {
        waits.add(levels);
    }
    Ok(Loads { by_level: waits })
}
