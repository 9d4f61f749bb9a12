//! Which `process` label each process counts under. None has two.
//!
//! A process that the config chooses is labelled with its pid or its name, and keeps that label whatever it calls
//! itself later. Any other process takes its parent's label.

use super::process_coverage::{ProcessCoverage, Status};
use crate::config::Process;
use crate::host::ProcessInfo;
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{Map, Pid, Set, Text};

/// These bound the memory and the series. The labels include those that linger.
const MAX_MEMBERS: usize = 16_384;
const MAX_LABELS: usize = 1024;

/// Unlike a pid, this is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ProcessKey {
    pub pid: Pid,
    pub started: u64,
}

impl ProcessKey {
    pub fn of(process: &ProcessInfo) -> Self {
        Self {
            pid: process.pid,
            started: process.started,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Chosen,
    Descendant,
}

#[derive(Clone)]
struct Member {
    label: Text,
    reason: Reason,
}

/// What a process passes on to its children.
#[derive(Clone, Default)]
struct Inheritance {
    label: Option<Text>,
    /// The label whose events it has now.
    counted_under: Option<Text>,
}

/// The outcome of a scan.
#[derive(Default)]
pub struct Assignment {
    pub members: Map<Text, Vec<ProcessKey>>,
    /// Labels whose events miss a member, or reach a process that is not one.
    pub outdated: Set<Text>,
    /// Processes that have no label for lack of room.
    pub over_limit: u64,
}

#[derive(Default)]
pub struct ChosenProcesses {
    chosen: Vec<Process>,
    /// If set, only processes in these cgroups are chosen.
    within: Option<Selection>,
    /// For each chosen pid, the start time of the process that had it at the first scan, if any did.
    first_holders: Map<Pid, Option<u64>>,
    members: Map<ProcessKey, Member>,
    /// Whether the settings have changed since the last scan.
    is_reconfigured: bool,
}

impl ChosenProcesses {
    pub fn configure(&mut self, chosen: Vec<Process>, within: Option<Selection>) {
        self.is_reconfigured |= self.chosen != chosen || self.within != within;
        self.first_holders
            .retain(|pid, _| chosen.contains(&Process::Pid(*pid)));
        self.chosen = chosen;
        self.within = within;
    }

    pub fn chooses_by_name(&self) -> bool {
        let mut choices = self.chosen.iter();
        choices.any(|choice| matches!(choice, Process::Name(_)))
    }

    pub fn is_chosen_name(&self, name: &str) -> bool {
        let mut choices = self.chosen.iter();
        choices.any(|choice| matches!(choice, Process::Name(_)) && choice.matches(0, name))
    }

    /// Whether a process is in the group's cgroups. `None` if it is gone.
    pub fn is_within(&self, node: &Node, pid: Pid) -> Option<bool> {
        let Some(selection) = &self.within else {
            return Some(true);
        };
        let path = node.directory.tree.of_thread(&node.host, pid)?;
        Some(!selection.owners(&node.directory, &path).is_empty())
    }

    /// The label that the config gives a process for its own sake.
    fn own_label(&self, node: &Node, process: &ProcessInfo) -> Option<Text> {
        let label = self.chosen.iter().find_map(|choice| match choice {
            Process::Pid(pid) => {
                let is_first_holder = *pid == process.pid
                    && self.first_holders.get(pid) == Some(&Some(process.started));
                is_first_holder.then(|| pid.to_string().into())
            }
            Process::Name(_) => {
                let matches = choice.matches(process.pid, &process.name);
                matches.then(|| process.name.clone())
            }
        })?;
        self.is_within(node, process.pid)?.then_some(label)
    }

    /// Whether a label that a process got earlier still holds.
    fn may_keep(&self, node: &Node, label: &str, pid: Pid) -> bool {
        if !self.is_reconfigured {
            return true;
        }
        let is_chosen_pid = label
            .parse()
            .is_ok_and(|pid| self.first_holders.contains_key(&pid));
        (is_chosen_pid || self.is_chosen_name(label)) && self.is_within(node, pid) == Some(true)
    }

    fn note_first_holders(&mut self, processes: &[ProcessInfo]) {
        for choice in &self.chosen {
            if let Process::Pid(pid) = choice {
                self.first_holders.entry(*pid).or_insert_with(|| {
                    let holder = processes.iter().find(|process| process.pid == *pid);
                    holder.map(|process| process.started)
                });
            }
        }
    }

    /// The label whose events a process has now.
    fn counted_under(
        &self,
        process: &ProcessInfo,
        parent: &Inheritance,
        coverage: &ProcessCoverage,
    ) -> Option<Text> {
        if let Some(member) = self.members.get(&ProcessKey::of(process)) {
            return Some(member.label.clone());
        }
        match coverage.status(process.pid) {
            Some(Status::Counted { label, .. }) => Some(label.clone()),
            Some(Status::Awaited { .. }) => None,
            None => parent.counted_under.clone(),
        }
    }

    fn membership(
        &self,
        node: &Node,
        process: &ProcessInfo,
        parent: &Inheritance,
        counted_under: Option<&Text>,
    ) -> Option<Member> {
        if let Some(member) = self.members.get(&ProcessKey::of(process))
            && member.reason == Reason::Chosen
            && self.may_keep(node, &member.label, process.pid)
        {
            return Some(member.clone());
        }
        if let Some(label) = self.own_label(node, process) {
            let reason = Reason::Chosen;
            return Some(Member { label, reason });
        }
        // A descendant keeps its label when its parent ends.
        let kept = counted_under.filter(|label| self.may_keep(node, label, process.pid));
        let label = kept.or(parent.label.as_ref())?.clone();
        let reason = Reason::Descendant;
        Some(Member { label, reason })
    }

    /// Labels the live processes. `labels` are those in use, and new ones are added while there is room.
    pub fn assign(
        &mut self,
        node: &Node,
        processes: &[ProcessInfo],
        mut labels: Set<Text>,
        coverage: &mut ProcessCoverage,
    ) -> Assignment {
        self.note_first_holders(processes);
        let pids: Set<Pid> = processes.iter().map(|process| process.pid).collect();
        let mut children = Map::<Pid, Vec<&ProcessInfo>>::default();
        let mut pending = Vec::new();
        for process in processes {
            if pids.contains(&process.parent) {
                children.entry(process.parent).or_default().push(process);
            } else {
                pending.push((process, Inheritance::default()));
            }
        }
        let mut assignment = Assignment::default();
        let mut members = Map::default();
        while let Some((process, parent)) = pending.pop() {
            let counted_under = self.counted_under(process, &parent, coverage);
            let mut member = self.membership(node, process, &parent, counted_under.as_ref());
            if let Some(Member { label, .. }) = &member {
                let has_label_room = labels.len() < MAX_LABELS || labels.contains(label);
                if has_label_room && members.len() < MAX_MEMBERS {
                    labels.insert(label.clone());
                } else {
                    assignment.over_limit += 1;
                    member = None;
                }
            }
            let label = member.as_ref().map(|member| member.label.clone());
            if label != counted_under {
                assignment.outdated.extend(label.clone());
                assignment.outdated.extend(counted_under.clone());
            }
            if let Some(member) = member {
                let key = ProcessKey::of(process);
                let keys = assignment.members.entry(member.label.clone());
                keys.or_default().push(key);
                members.insert(key, member);
            } else {
                coverage.forget(process.pid);
            }
            let inheritance = Inheritance {
                label,
                counted_under,
            };
            for child in children.remove(&process.pid).unwrap_or_default() {
                pending.push((child, inheritance.clone()));
            }
        }
        self.members = members;
        self.is_reconfigured = false;
        assignment
    }
}
