//! From an address in a process to a module and an offset in it.

use std::io;
use std::ops::ControlFlow;
use std::time::Instant;

use super::address_space::AddressSpace;
use super::process::Mappings;
use super::recent_ranges::MappedRange;
use super::{Location, ModuleId, Origin, Tasks};
use crate::decode::record::CpuMode;
use crate::host::Host;
use crate::model::{OwnerId, Pid};
use crate::symbols::ModuleKey;

/// A process and the ancestors whose root folders may serve once it has exited.
const LINEAGE: usize = 4;
/// So much of any process's `maps` is always read. Few programs have more.
const FREE_TEXT: u64 = 256 << 10;
/// What is read beyond that comes out of an allowance that all processes share.
const MOST_ALLOWANCE: u64 = 16 << 20;
const ALLOWANCE_PER_SECOND: f64 = (2 << 20) as f64;

/// Reads `/proc/PID/maps`. The kernel is slow to write a large one, so processes cannot have that done at will.
pub struct MapsReader {
    allowance: u64,
    refilled: Instant,
}

impl MapsReader {
    pub fn new() -> Self {
        Self {
            allowance: MOST_ALLOWANCE,
            refilled: Instant::now(),
        }
    }

    fn read(
        &mut self,
        host: &Host,
        pid: Pid,
        most_bytes: usize,
    ) -> io::Result<(AddressSpace, Mappings)> {
        let earned = self.refilled.elapsed().as_secs_f64() * ALLOWANCE_PER_SECOND;
        self.allowance = MOST_ALLOWANCE.min(self.allowance + earned as u64);
        self.refilled = Instant::now();
        let mut space = AddressSpace::default();
        let read = host.read_mappings(pid, FREE_TEXT + self.allowance, |mapping| {
            if space.bytes() > most_bytes {
                return ControlFlow::Break(());
            }
            space.map(mapping);
            ControlFlow::Continue(())
        })?;
        let charged = read.bytes.saturating_sub(FREE_TEXT);
        self.allowance = self.allowance.saturating_sub(charged);
        if read.is_whole {
            Ok((space, Mappings::Whole))
        } else {
            Ok((space, Mappings::Partial))
        }
    }
}

impl Tasks {
    pub(super) fn read_mappings_if_unread(&mut self, pid: Pid) {
        if self.process(pid).mappings == Mappings::Unread {
            self.read_mappings(pid);
        }
    }

    #[cold]
    fn read_mappings(&mut self, pid: Pid) {
        let most_bytes = self.memory.processes / 2;
        let read = match (&self.host, &mut self.maps_reader) {
            (Some(host), Some(reader)) if !self.coming_execs.contains_key(&pid) => {
                reader.read(host, pid, most_bytes)
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        match read {
            Ok((space, mappings)) if !space.is_empty() || mappings == Mappings::Partial => {
                let bytes = space.bytes();
                self.growth += bytes;
                let process = self.process(pid);
                process.space = space;
                process.mappings = mappings;
                process.bytes_when_read = bytes;
                return;
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.shortfall.complain(
                    "the memory maps of other users' processes cannot be read",
                    "grant CAP_SYS_PTRACE",
                )
            }
            _ => {}
        }
        // The process has gone, or has become another program. What its records told is all that there is.
        self.process(pid).mappings = Mappings::Whole;
    }

    /// Counts an address that has no name for lack of memory.
    #[cold]
    fn shed_address(&mut self) {
        self.shortfall.dropped.add("address_limit", 1);
        self.shortfall.complain(
            "a cgroup's processes have more executable mappings than fit its share of memory, so some of their \
             samples are [unknown]",
            "look for the cgroup with [unknown] in `module`; other cgroups are not affected",
        );
    }

    fn lineage(&self, pid: Pid) -> Vec<Pid> {
        let parent = |pid: &Pid| self.processes.get(pid)?.parent;
        std::iter::successors(Some(pid), parent)
            .take(LINEAGE)
            .collect()
    }

    /// The parent of a process, if the process still runs the code that it inherited from that very parent.
    fn forked_from(&self, pid: Pid) -> Option<Pid> {
        if let Some(host) = &self.host
            && let Some(child) = host.process(pid)
        {
            let parent = host.process(child.parent)?;
            return child.is_fork_of(&parent).then_some(parent.pid);
        }
        let process = self.processes.get(&pid)?;
        process.parent.filter(|_| process.runs_parents_program)
    }

    fn jit_module(&mut self, pid: Pid, owner: OwnerId) -> Option<ModuleId> {
        let cached = self.process(pid).jit;
        if let Some(module) = self.tables.cached(cached) {
            return Some(module);
        }
        let mut alternatives = Vec::new();
        if let Some(mapping) = self.process(pid).space.jit_dump.clone() {
            let lineage = self.lineage(pid);
            alternatives.push(ModuleKey::JitDump { mapping, lineage });
        }
        let forked_from = std::iter::successors(Some(pid), |pid| self.forked_from(*pid));
        alternatives.extend(forked_from.take(LINEAGE).skip(1).map(ModuleKey::Jit));
        let key = ModuleKey::Jit(pid);
        let module = self.tables.add_module_with(key, alternatives, owner)?;
        self.process(pid).jit = Some(self.tables.cache(module));
        Some(module)
    }

    fn find_range(&mut self, pid: Pid, owner: OwnerId, address: u64) -> Option<MappedRange> {
        match self.process(pid).mappings {
            Mappings::Unread => self.read_mappings(pid),
            Mappings::Shed { until } if until <= Instant::now() => self.read_mappings(pid),
            _ => {}
        }
        let process = self.processes.get(&pid)?;
        let Some(found) = process.space.find(address) else {
            if process.mappings != Mappings::Whole {
                self.shed_address();
            }
            return None;
        };
        let (start, end) = (found.start, found.end);
        let mut bias = 0;
        let module = match found.file {
            Some(file) => {
                bias = file.mapping.offset.wrapping_sub(file.mapping.start);
                let mut module = self.tables.cached(file.module.get());
                if module.is_none() {
                    let key = ModuleKey::File {
                        mapping: file.mapping.clone(),
                        lineage: self.lineage(pid),
                    };
                    module = self.tables.add_module(key, owner);
                    file.module.set(module.map(|id| self.tables.cache(id)));
                }
                module
            }
            None => self.jit_module(pid, owner),
        };
        let Some(module) = module else {
            self.shed_address();
            return None;
        };
        Some(MappedRange {
            pid,
            start,
            end,
            bias,
            module,
        })
    }

    /// Makes the range of an address the last one. Returns false if it has none.
    #[inline(never)]
    fn look_up(&mut self, pid: Pid, owner: OwnerId, address: u64) -> bool {
        if self.recent.recall(pid, address) {
            return true;
        }
        let Some(range) = self.find_range(pid, owner, address) else {
            return false;
        };
        self.recent.add(address, range);
        true
    }

    /// The only file whose static data could lie at an address of a process.
    pub fn file_for_data(&self, pid: Pid, address: u64) -> Option<ModuleKey> {
        /// No program's code and static data span more.
        const MAX_IMAGE: u64 = 4 << 30;
        let mapping = self.processes.get(&pid)?.space.file_below(address)?;
        (address - mapping.start < MAX_IMAGE).then(|| ModuleKey::File {
            mapping: mapping.clone(),
            lineage: self.lineage(pid),
        })
    }

    #[inline(always)]
    pub fn locate(&mut self, origin: Origin, mode: CpuMode, address: u64) -> Location {
        let pid = match (mode, origin.task) {
            (CpuMode::User, Some(task)) => task.pid,
            (CpuMode::User, None) => return Location::UNKNOWN,
            (CpuMode::Kernel, _) => {
                return Location {
                    module: ModuleId::KERNEL,
                    offset: address,
                };
            }
            (CpuMode::Foreign, _) => {
                return Location {
                    module: ModuleId::GUEST,
                    offset: 0,
                };
            }
        };
        if !self.recent.last.contains(pid, address) && !self.look_up(pid, origin.owner, address) {
            return Location::UNKNOWN;
        }
        let MappedRange { module, bias, .. } = self.recent.last;
        self.tables.hit(module);
        Location {
            module,
            offset: address.wrapping_add(bias),
        }
    }
}
