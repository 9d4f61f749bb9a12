//! Narrows a profile to a cgroup, a process, a thread or a reason for blocking, and splits it by them.

use std::sync::Arc;

use super::compact::CompactRun;
use crate::model::{
    BlockReason, ContendedLine, Frame, Function, Map, OwnerId, Pid, Profile, Row, Set, Text,
    Thread, is_within,
};

/// The kernel cuts the names of processes and threads to this many bytes.
const KERNEL_NAME_BYTES: usize = 15;

#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    /// With its descendants.
    pub cgroup: String,
    pub pid: Option<Pid>,
    pub process: Option<String>,
    /// A name or an id.
    pub thread: Option<String>,
    pub reason: Option<BlockReason>,
}

fn has_name(known: Option<&Text>, wanted: &str) -> bool {
    let cut = wanted.get(..KERNEL_NAME_BYTES).unwrap_or(wanted);
    known.is_some_and(|known| **known == *wanted || **known == *cut)
}

impl Filter {
    pub fn of_cgroup(path: &str) -> Self {
        Self {
            cgroup: match path.trim_end_matches('/') {
                "" => "/".into(),
                path => path.into(),
            },
            pid: None,
            process: None,
            thread: None,
            reason: None,
        }
    }

    pub fn names_tasks(&self) -> bool {
        self.pid.is_some() || self.process.is_some() || self.thread.is_some()
    }

    fn allows(&self, reason: Option<BlockReason>) -> bool {
        self.reason.is_none() || self.reason == reason
    }

    fn matches(&self, cgroup: Option<&str>, thread: Option<&Thread>) -> bool {
        if !is_within(cgroup.unwrap_or("/"), &self.cgroup) {
            return false;
        }
        let Some(thread) = thread else {
            return !self.names_tasks();
        };
        let is_the_process = |name: &String| has_name(thread.process_name.as_ref(), name);
        let is_the_thread =
            |name: &String| has_name(thread.name.as_ref(), name) || name.parse() == Ok(thread.tid);
        self.pid.is_none_or(|pid| pid == thread.pid)
            && self.process.as_ref().is_none_or(is_the_process)
            && self.thread.as_ref().is_none_or(is_the_thread)
    }

    /// A line belongs to no one thread, so it stays if some stack of its process does.
    fn narrow_lines<'a>(
        &self,
        lines: &mut Vec<ContendedLine>,
        threads: impl Iterator<Item = &'a Arc<Thread>>,
    ) {
        lines.retain(|line| is_within(line.cgroup.as_deref().unwrap_or("/"), &self.cgroup));
        if self.names_tasks() && !lines.is_empty() {
            let pids: Set<Pid> = threads.map(|thread| thread.pid).collect();
            lines.retain(|line| line.pid.is_some_and(|pid| pids.contains(&pid)));
        }
    }

    pub(super) fn narrow_run(&self, run: &mut CompactRun) {
        let CompactRun { head, tables, rows } = run;
        let cgroup_of = |owner: OwnerId| head.owners[owner.index()].cgroup.as_deref();
        rows.retain(|row| {
            let thread = tables.thread(&row.key).map(Arc::as_ref);
            self.allows(row.key.reason) && self.matches(cgroup_of(row.key.owner), thread)
        });
        head.measures
            .retain(|one| self.matches(one.owner.and_then(cgroup_of), None));
        let threads = rows.iter().filter_map(|row| tables.thread(&row.key));
        self.narrow_lines(&mut head.contended_lines, threads);
    }

    pub fn narrow(&self, profile: &mut Profile) {
        let rows = &mut profile.rows;
        rows.retain(|row| {
            self.allows(row.reason) && self.matches(row.cgroup.as_deref(), row.thread.as_deref())
        });
        let threads = rows.iter().filter_map(|row| row.thread.as_ref());
        self.narrow_lines(&mut profile.contended_lines, threads);
    }
}

/// Whose name becomes the root frame of each stack.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    Process,
    Thread,
    /// What a blocked thread waits for
    Reason,
}

impl Split {
    fn root(self, row: &Row) -> Function {
        let thread = row.thread.as_deref();
        let (name, module) = match self {
            Self::Process => (thread.and_then(|one| one.process_name.clone()), "[process]"),
            Self::Thread => (thread.and_then(|one| one.name.clone()), "[thread]"),
            Self::Reason => (
                row.reason.map(|reason| <&str>::from(reason).into()),
                "[reason]",
            ),
        };
        Function {
            name: name.unwrap_or_else(|| Function::UNKNOWN.into()),
            module: module.into(),
        }
    }

    pub fn apply(self, profile: &mut Profile) {
        let mut functions = profile.functions.to_vec();
        let mut frames = profile.frames.to_vec();
        let mut roots = Map::<Function, u32>::default();
        for row in &mut profile.rows {
            let entry = roots.entry(self.root(row));
            let root = *entry.or_insert_with_key(|root| {
                frames.push(Frame {
                    function: functions.len() as u32,
                    path: Some(root.module.clone()),
                    ..Frame::default()
                });
                functions.push(root.clone());
                frames.len() as u32 - 1
            });
            row.stack = row.stack.iter().copied().chain([root]).collect();
        }
        profile.functions = functions.into();
        profile.frames = frames.into();
    }
}
