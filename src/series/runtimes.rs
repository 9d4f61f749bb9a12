//! The state of each language runtime, from the processes that have it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{
    Block, Family, Labels, Language, Pid, Problem, Report, RuntimeProcess, Series, Source, State,
    Tier,
};

/// A process chooses its version, so the number of labels is bounded. The rarest are `[other]`.
const MAX_VERSIONS: usize = 16;
const MAX_PROBLEMS: usize = 8;

/// The processes of each version, the commonest first.
fn by_version<'a>(processes: &[&'a RuntimeProcess]) -> Vec<(&'a str, Vec<&'a RuntimeProcess>)> {
    let mut versions = BTreeMap::<&str, Vec<_>>::new();
    for process in processes {
        versions.entry(&process.version).or_default().push(*process);
    }
    let mut versions: Vec<_> = versions.into_iter().collect();
    versions.sort_by_key(|(_, processes)| std::cmp::Reverse(processes.len()));
    if versions.len() > MAX_VERSIONS {
        let rest = versions.drain(MAX_VERSIONS..).flat_map(|(_, rest)| rest);
        let rest = rest.collect();
        versions.push(("[other]", rest));
    }
    versions
}

/// Each distinct problem once, with the first process that has it.
fn problems(processes: &[&RuntimeProcess]) -> Vec<Problem> {
    let mut distinct: Vec<(Pid, &Problem)> = Vec::new();
    for process in processes {
        if let Some(problem) = &process.problem
            && distinct.len() < MAX_PROBLEMS
            && distinct.iter().all(|(_, other)| *other != problem)
        {
            distinct.push((process.pid, problem));
        }
    }
    let about_process =
        |(pid, problem): (Pid, &Problem)| problem.clone().about(format_args!("process {pid}"));
    distinct.into_iter().map(about_process).collect()
}

fn report(language: Language, processes: &[&RuntimeProcess]) -> Report {
    let mut series = Vec::new();
    let mut details = Vec::new();
    for (version, processes) in by_version(processes) {
        details.push(format!("{} of version {version}", processes.len()));
        let mut states = BTreeMap::<State, f64>::new();
        for process in processes {
            *states.entry(process.state()).or_default() += 1.0;
        }
        for (state, count) in states {
            let labels = Labels::new(&[
                ("runtime", language.word()),
                ("version", version),
                ("state", state.into()),
            ]);
            series.push(Series::gauge(Family::RuntimeProcesses, labels, count));
        }
    }
    Report {
        source: Source::new(
            "runtime",
            language.module(),
            processes.iter().any(|one| one.problem.is_none()),
            format!("processes: {}", details.join(", ")),
            problems(processes),
        ),
        blocks: vec![Arc::new(Block::unowned(Tier::Health, series))],
        latest: None,
    }
}

/// A report for each runtime that has a process. One that several sessions know is counted once.
pub fn report_runtimes<'a>(processes: impl Iterator<Item = &'a RuntimeProcess>) -> Vec<Report> {
    let mut processes: Vec<_> = processes.collect();
    processes.sort_by_key(|process| (process.language, process.pid, process.state()));
    processes.dedup_by_key(|process| (process.language, process.pid));
    let by_language = processes.chunk_by(|one, next| one.language == next.language);
    by_language
        .map(|processes| report(processes[0].language, processes))
        .collect()
}
